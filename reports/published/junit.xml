<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="samebits card" timestamp="2027-01-04T11:08:14+00:00" time="225.64" tests="825" failures="0" errors="0" skipped="6">
    <properties>
      <property name="verdict" value="pass" />
      <property name="scope" value="cpu, gpu, vllm, a soak of 1 min, without vLLM's marlin" />
    </properties>
    <testcase classname="bundles" name="equals_its_dense_twin_at_every_loop[cpu]" time="0.149" />
    <testcase classname="bundles" name="equals_its_dense_twin_at_every_loop[cuda]" time="0.797" />
    <testcase classname="bundles" name="one_flipped_bit_is_refused[cpu]" time="0.177" />
    <testcase classname="bundles" name="one_flipped_bit_is_refused[cuda]" time="0.224" />
    <testcase classname="bundles" name="verifies_against_its_source[cpu-the CPU]" time="0.19" />
    <testcase classname="bundles" name="verifies_against_its_source[cpu-the same device]" time="2.204" />
    <testcase classname="bundles" name="verifies_against_its_source[cuda-the CPU]" time="9.636" />
    <testcase classname="bundles" name="verifies_against_its_source[cuda-the same device]" time="3.194" />
    <testcase classname="comparator" name="elements_past_two_to_the_31_are_read[aligned]" time="0.027" />
    <testcase classname="comparator" name="elements_past_two_to_the_31_are_read[unaligned]" time="0.629" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.bfloat16]" time="0.007" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.bool]" time="0.064" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.complex128]" time="0.017" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.float16]" time="0.01" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.float32]" time="0.01" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.float64]" time="0.011" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.float8_e4m3fn]" time="0.007" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.float8_e5m2]" time="0.007" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.int16]" time="0.007" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.int64]" time="0.011" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cpu-torch.uint8]" time="0.006" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.bfloat16]" time="0.011" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.bool]" time="3.278" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.complex128]" time="0.017" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.float16]" time="0.012" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.float32]" time="0.126" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.float64]" time="0.014" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.float8_e4m3fn]" time="0.012" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.float8_e5m2]" time="0.011" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.int16]" time="0.395" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.int64]" time="0.161" />
    <testcase classname="comparator" name="one_flipped_bit_is_found[cuda-torch.uint8]" time="0.012" />
    <testcase classname="comparator" name="strides_and_device_do_not_matter[cpu]" time="0.044" />
    <testcase classname="comparator" name="strides_and_device_do_not_matter[cuda]" time="0.026" />
    <testcase classname="comparator" name="zeros_differ_by_sign_and_a_nan_equals_itself[cpu]" time="0.001" />
    <testcase classname="comparator" name="zeros_differ_by_sign_and_a_nan_equals_itself[cuda]" time="0.01" />
    <testcase classname="concatenation" name="commutes_with_dequantizing[cpu]" time="0.127" />
    <testcase classname="concatenation" name="commutes_with_dequantizing[cuda]" time="0.159" />
    <testcase classname="concatenation" name="commutes_with_packing[cpu]" time="0.701" />
    <testcase classname="concatenation" name="commutes_with_packing[cuda]" time="4.1" />
    <testcase classname="concatenation" name="is_associative[cpu]" time="0.152" />
    <testcase classname="concatenation" name="is_associative[cuda]" time="0.476" />
    <testcase classname="concatenation" name="refuses_an_empty_list" time="0.001" />
    <testcase classname="concatenation" name="refuses_mixed_weights[cpu]" time="0.144" />
    <testcase classname="concatenation" name="refuses_mixed_weights[cuda]" time="0.17" />
    <testcase classname="concatenation" name="splits_back[cpu]" time="0.15" />
    <testcase classname="concatenation" name="splits_back[cuda]" time="1.519" />
    <testcase classname="dispatch" name="compiles_as_one_graph[cpu]" time="7.433" />
    <testcase classname="dispatch" name="compiles_as_one_graph[cuda]" time="6.105" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cpu-even-torch.bfloat16]" time="0.04" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cpu-even-torch.float16]" time="0.04" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cpu-even-torch.float32]" time="0.046" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cpu-odd-torch.bfloat16]" time="0.092" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cpu-odd-torch.float16]" time="0.011" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cpu-odd-torch.float32]" time="0.033" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cuda-even-torch.bfloat16]" time="0.342" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cuda-even-torch.float16]" time="0.119" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cuda-even-torch.float32]" time="0.172" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cuda-odd-torch.bfloat16]" time="3.426" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cuda-odd-torch.float16]" time="0.524" />
    <testcase classname="dispatch" name="equals_the_dense_layer[cuda-odd-torch.float32]" time="0.201" />
    <testcase classname="dispatch" name="fused_mode_with_bias_scaling_and_loops[compiled]" time="0.779" />
    <testcase classname="dispatch" name="fused_mode_with_bias_scaling_and_loops[eager]" time="1.364" />
    <testcase classname="dispatch" name="graph_replay_follows_its_input[cuda]" time="0.015" />
    <testcase classname="dispatch" name="threads_in_different_loops_keep_their_own_weights[cpu]" time="0.052" />
    <testcase classname="dispatch" name="threads_in_different_loops_keep_their_own_weights[cuda]" time="0.038" />
    <testcase classname="draft_distribution" name="a_draw_lies_in_the_positive_support[cpu]" time="0.142" />
    <testcase classname="draft_distribution" name="a_draw_lies_in_the_positive_support[cuda]" time="0.012" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cpu-all-masked]" time="0.003" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cpu-infinity]" time="0.002" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cpu-nan]" time="0.003" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cpu-negative-nan]" time="0.003" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cuda-all-masked]" time="0.001" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cuda-infinity]" time="0.001" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cuda-nan]" time="0.005" />
    <testcase classname="draft_distribution" name="a_row_that_is_no_distribution_is_refused[cuda-negative-nan]" time="0.001" />
    <testcase classname="draft_distribution" name="frozen_distribution_and_draws[cpu]" time="0.073" />
    <testcase classname="draft_distribution" name="frozen_distribution_and_draws[cuda]" time="4.074" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cpu-2-biased]" time="0.106" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cpu-2-plain]" time="0.054" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cpu-4-biased]" time="0.131" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cpu-4-plain]" time="0.091" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cpu-uneven-biased]" time="0.111" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cpu-uneven-plain]" time="0.069" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cuda-2-biased]" time="0.038" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cuda-2-plain]" time="0.164" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cuda-4-biased]" time="0.069" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cuda-4-plain]" time="0.069" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cuda-uneven-biased]" time="1.233" />
    <testcase classname="draft_distribution" name="ranks_select_what_the_whole_vocabulary_gives[cuda-uneven-plain]" time="2.288" />
    <testcase classname="draft_distribution" name="the_draw_equals_the_cpus_also_in_a_replay[1024]" time="1.74" />
    <testcase classname="draft_distribution" name="the_draw_equals_the_cpus_also_in_a_replay[1]" time="0.968" />
    <testcase classname="draft_distribution" name="the_draw_equals_the_cpus_also_in_a_replay[33]" time="0.593" />
    <testcase classname="draft_distribution" name="the_kernels_equal_the_plain_reference[1-1]" time="1.501" />
    <testcase classname="draft_distribution" name="the_kernels_equal_the_plain_reference[262145-100]" time="1.774" />
    <testcase classname="draft_distribution" name="the_kernels_equal_the_plain_reference[33-32]" time="0.009" />
    <testcase classname="draft_distribution" name="the_kernels_equal_the_plain_reference[4099-5]" time="0.029" />
    <testcase classname="draft_distribution" name="the_kernels_equal_the_plain_reference[49152-32]" time="0.218" />
    <testcase classname="draft_distribution" name="the_kernels_equal_the_plain_reference[9000-500]" time="0.347" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cpu-bf16-e4m3]" time="37.214" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cpu-bf16-e5m2]" time="0.003" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cpu-fp16-e4m3]" time="0.004" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cpu-fp16-e5m2]" time="0.003" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cuda-bf16-e4m3]" time="7.657" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cuda-bf16-e5m2]" time="0.003" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cuda-fp16-e4m3]" time="0.002" />
    <testcase classname="fp8_casts" name="frozen_cast_within_range[cuda-fp16-e5m2]" time="0.002" />
    <testcase classname="fp8_table" name="a_lookup_on_another_stream_leaves_a_queued_upload_alone" time="0.36" />
    <testcase classname="fp8_table" name="a_table_of_the_real_geometry[cpu]" time="0.189" />
    <testcase classname="fp8_table" name="a_table_of_the_real_geometry[cuda]" time="0.206" />
    <testcase classname="fp8_table" name="frozen_ids_of_a_real_size_config[cpu]" time="0.003" />
    <testcase classname="fp8_table" name="frozen_ids_of_a_real_size_config[cuda]" time="0.434" />
    <testcase classname="fp8_table" name="frozen_values_of_all_256_codes[cpu-torch.bfloat16]" time="0.024" />
    <testcase classname="fp8_table" name="frozen_values_of_all_256_codes[cpu-torch.float16]" time="0.026" />
    <testcase classname="fp8_table" name="frozen_values_of_all_256_codes[cpu-torch.float32]" time="0.024" />
    <testcase classname="fp8_table" name="frozen_values_of_all_256_codes[cuda-torch.bfloat16]" time="0.175" />
    <testcase classname="fp8_table" name="frozen_values_of_all_256_codes[cuda-torch.float16]" time="0.025" />
    <testcase classname="fp8_table" name="frozen_values_of_all_256_codes[cuda-torch.float32]" time="0.025" />
    <testcase classname="fp8_table" name="replay_follows_new_tokens_and_ignores_padding[compiled]" time="5.713" />
    <testcase classname="fp8_table" name="replay_follows_new_tokens_and_ignores_padding[eager]" time="0.092" />
    <testcase classname="fp8_table" name="the_hash_kernel_equals_the_reference_on_padding_and_bad_tokens" time="0.346" />
    <testcase classname="fp8_table" name="the_host_never_works_while_the_stream_captures" time="0.043" />
    <testcase classname="fp8_table" name="the_layer_joins_hash_lookup_and_scale[cpu]" time="0.181" />
    <testcase classname="fp8_table" name="the_layer_joins_hash_lookup_and_scale[cuda]" time="0.886" />
    <testcase classname="graph_audit" name="a_correct_drafter_passes_and_is_not_disturbed" time="0.326" />
    <testcase classname="graph_audit" name="a_stale_buffer_is_caught" time="0.029" />
    <testcase classname="looped_model" name="a_replayed_or_compiled_model_equals_the_twin_too[cpu]" time="3.526" />
    <testcase classname="looped_model" name="a_replayed_or_compiled_model_equals_the_twin_too[cuda]" time="0.331" />
    <testcase classname="looped_model" name="equals_its_dense_twin_at_every_loop[cpu]" time="2.067" />
    <testcase classname="looped_model" name="equals_its_dense_twin_at_every_loop[cuda]" time="5.545" />
    <testcase classname="looped_model" name="the_dense_weights_are_released[cpu]" time="0.001" />
    <testcase classname="looped_model" name="the_dense_weights_are_released[cuda]" time="0.001" />
    <testcase classname="looped_model" name="the_variants_really_differ_by_loop[cpu]" time="0.005" />
    <testcase classname="looped_model" name="the_variants_really_differ_by_loop[cuda]" time="0.038" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu--inf-bfloat16]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu--inf-float16]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu--inf-float32]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu-inf-bfloat16]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu-inf-float16]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu-inf-float32]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu-nan-bfloat16]" time="0.002" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu-nan-float16]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cpu-nan-float32]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda--inf-bfloat16]" time="0.003" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda--inf-float16]" time="0.003" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda--inf-float32]" time="0.012" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda-inf-bfloat16]" time="0.002" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda-inf-float16]" time="0.003" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda-inf-float32]" time="0.003" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda-nan-bfloat16]" time="0.032" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda-nan-float16]" time="0.003" />
    <testcase classname="packing" name="a_weight_that_is_not_finite_is_refused[cuda-nan-float32]" time="0.003" />
    <testcase classname="packing" name="a_weight_that_would_overflow_is_refused[cpu]" time="0.001" />
    <testcase classname="packing" name="a_weight_that_would_overflow_is_refused[cuda]" time="0.009" />
    <testcase classname="packing" name="frozen_dequantizing_of_every_code_and_scale[cpu-bfloat16]" time="0.012" />
    <testcase classname="packing" name="frozen_dequantizing_of_every_code_and_scale[cpu-float16]" time="0.01" />
    <testcase classname="packing" name="frozen_dequantizing_of_every_code_and_scale[cpu-float32]" time="0.015" />
    <testcase classname="packing" name="frozen_dequantizing_of_every_code_and_scale[cuda-bfloat16]" time="0.011" />
    <testcase classname="packing" name="frozen_dequantizing_of_every_code_and_scale[cuda-float16]" time="0.009" />
    <testcase classname="packing" name="frozen_dequantizing_of_every_code_and_scale[cuda-float32]" time="0.015" />
    <testcase classname="packing" name="frozen_packing[cpu-301-32-bfloat16]" time="0.004" />
    <testcase classname="packing" name="frozen_packing[cpu-301-32-float16]" time="0.004" />
    <testcase classname="packing" name="frozen_packing[cpu-301-32-float32]" time="0.004" />
    <testcase classname="packing" name="frozen_packing[cpu-50-7-bfloat16]" time="0.003" />
    <testcase classname="packing" name="frozen_packing[cpu-50-7-float16]" time="0.003" />
    <testcase classname="packing" name="frozen_packing[cpu-50-7-float32]" time="0.003" />
    <testcase classname="packing" name="frozen_packing[cpu-512-128-bfloat16]" time="0.006" />
    <testcase classname="packing" name="frozen_packing[cpu-512-128-float16]" time="0.006" />
    <testcase classname="packing" name="frozen_packing[cpu-512-128-float32]" time="0.006" />
    <testcase classname="packing" name="frozen_packing[cpu-512-32-bfloat16]" time="0.007" />
    <testcase classname="packing" name="frozen_packing[cpu-512-32-float16]" time="0.006" />
    <testcase classname="packing" name="frozen_packing[cpu-512-32-float32]" time="0.006" />
    <testcase classname="packing" name="frozen_packing[cuda-301-32-bfloat16]" time="0.32" />
    <testcase classname="packing" name="frozen_packing[cuda-301-32-float16]" time="0.113" />
    <testcase classname="packing" name="frozen_packing[cuda-301-32-float32]" time="0.099" />
    <testcase classname="packing" name="frozen_packing[cuda-50-7-bfloat16]" time="0.004" />
    <testcase classname="packing" name="frozen_packing[cuda-50-7-float16]" time="0.008" />
    <testcase classname="packing" name="frozen_packing[cuda-50-7-float32]" time="0.01" />
    <testcase classname="packing" name="frozen_packing[cuda-512-128-bfloat16]" time="0.274" />
    <testcase classname="packing" name="frozen_packing[cuda-512-128-float16]" time="0.261" />
    <testcase classname="packing" name="frozen_packing[cuda-512-128-float32]" time="0.234" />
    <testcase classname="packing" name="frozen_packing[cuda-512-32-bfloat16]" time="1.035" />
    <testcase classname="packing" name="frozen_packing[cuda-512-32-float16]" time="0.46" />
    <testcase classname="packing" name="frozen_packing[cuda-512-32-float32]" time="0.415" />
    <testcase classname="packing" name="kernels_equal_the_reference[1-1-32-bfloat16]" time="1.307" />
    <testcase classname="packing" name="kernels_equal_the_reference[1-1-32-float16]" time="0.11" />
    <testcase classname="packing" name="kernels_equal_the_reference[1-1-32-float32]" time="0.322" />
    <testcase classname="packing" name="kernels_equal_the_reference[2048-5632-32-bfloat16]" time="0.241" />
    <testcase classname="packing" name="kernels_equal_the_reference[2048-5632-32-float16]" time="0.23" />
    <testcase classname="packing" name="kernels_equal_the_reference[2048-5632-32-float32]" time="0.262" />
    <testcase classname="packing" name="kernels_equal_the_reference[3-47-32-bfloat16]" time="0.013" />
    <testcase classname="packing" name="kernels_equal_the_reference[3-47-32-float16]" time="0.01" />
    <testcase classname="packing" name="kernels_equal_the_reference[3-47-32-float32]" time="0.01" />
    <testcase classname="packing" name="kernels_equal_the_reference[33-1000-4096-bfloat16]" time="0.242" />
    <testcase classname="packing" name="kernels_equal_the_reference[33-1000-4096-float16]" time="0.226" />
    <testcase classname="packing" name="kernels_equal_the_reference[33-1000-4096-float32]" time="0.288" />
    <testcase classname="packing" name="kernels_equal_the_reference[4096-4096-128-bfloat16]" time="0.334" />
    <testcase classname="packing" name="kernels_equal_the_reference[4096-4096-128-float16]" time="0.207" />
    <testcase classname="packing" name="kernels_equal_the_reference[4096-4096-128-float32]" time="0.203" />
    <testcase classname="packing" name="kernels_equal_the_reference[5-4099-128-bfloat16]" time="0.008" />
    <testcase classname="packing" name="kernels_equal_the_reference[5-4099-128-float16]" time="0.008" />
    <testcase classname="packing" name="kernels_equal_the_reference[5-4099-128-float32]" time="0.007" />
    <testcase classname="packing" name="kernels_equal_the_reference[70000-8-32-bfloat16]" time="0.642" />
    <testcase classname="packing" name="kernels_equal_the_reference[70000-8-32-float16]" time="0.262" />
    <testcase classname="packing" name="kernels_equal_the_reference[70000-8-32-float32]" time="0.397" />
    <testcase classname="packing" name="kernels_reach_past_two_to_the_31_elements[32768]" time="0.027" />
    <testcase classname="packing" name="kernels_reach_past_two_to_the_31_elements[32769]" time="0.029" />
    <testcase classname="planted_faults" name="caught[cpu-any-cache_keyed_by_address]" time="0.055" />
    <testcase classname="planted_faults" name="caught[cpu-any-changes_from_run_to_run]" time="0.055" />
    <testcase classname="planted_faults" name="caught[cpu-any-changes_with_the_batch]" time="1.208" />
    <testcase classname="planted_faults" name="caught[cpu-any-changes_with_the_layout]" time="0.102" />
    <testcase classname="planted_faults" name="caught[cpu-any-fused_rounding_claims_compile]" time="28.568" />
    <testcase classname="planted_faults" name="caught[cpu-any-input_changed]" time="0.054" />
    <testcase classname="planted_faults" name="caught[cpu-any-output_aliases_a_reused_buffer]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cpu-any-reads_unwritten_memory]" time="0.053" />
    <testcase classname="planted_faults" name="caught[cpu-any-stale_rows_in_a_workspace]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cpu-any-strides_ignored]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cpu-any-writes_past_the_end]" time="3.985" />
    <testcase classname="planted_faults" name="caught[cpu-fp8-duplicates_merged_and_not_restored]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cpu-fp8-off_by_one_at_a_shards_edge]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cpu-fp8-row_offset_in_32_bits]" time="2.965" />
    <testcase classname="planted_faults" name="caught[cpu-fp8-scale_dropped]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cpu-fp8-scale_in_the_wrong_precision]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cpu-fp8-shard_10_before_shard_2]" time="0.303" />
    <testcase classname="planted_faults" name="caught[cpu-fp8-special_codes_decoded_as_normal]" time="0.106" />
    <testcase classname="planted_faults" name="caught[cpu-int4-minus_8_clamped]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cpu-int4-nibbles_swapped]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cpu-int4-partial_sums_rounded]" time="1.065" />
    <testcase classname="planted_faults" name="caught[cpu-int4-row_stride_ignores_padding]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cpu-int4-scale_rounded_twice]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cpu-int4-scales_repacked_with_wrong_k]" time="0.104" />
    <testcase classname="planted_faults" name="caught[cpu-int4-truncates_instead_of_rounding]" time="0.053" />
    <testcase classname="planted_faults" name="caught[cpu-int4-zero_point_0_wraps]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cpu-int4-zero_point_off_by_one]" time="3.355" />
    <testcase classname="planted_faults" name="caught[cpu-ngram-boundaries_of_an_earlier_batch]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cpu-ngram-multipliers_paired_oldest_first]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cpu-ngram-rows_one_step_stale]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cpu-ngram-zeros_when_nothing_was_staged]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cpu-sampler-drafts_always_accepted]" time="2.91" />
    <testcase classname="planted_faults" name="caught[cpu-sampler-recovery_drawn_from_p]" time="3.261" />
    <testcase classname="planted_faults" name="caught[cpu-sampler-temperature_in_float32]" time="0.166" />
    <testcase classname="planted_faults" name="caught[cpu-sampler-ties_go_to_the_higher_id]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cpu-sampler-verified_against_the_untruncated_q]" time="3.762" />
    <testcase classname="planted_faults" name="caught[cpu-shards-every_shard_gets_the_first_rows]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cpu-shards-every_shard_gets_the_first_scales]" time="0.055" />
    <testcase classname="planted_faults" name="caught[cpu-shards-fused_in_order_of_arrival]" time="0.054" />
    <testcase classname="planted_faults" name="caught[cpu-shards-iterator_used_up]" time="0.002" />
    <testcase classname="planted_faults" name="caught[cuda-any-cache_keyed_by_address]" time="0.104" />
    <testcase classname="planted_faults" name="caught[cuda-any-changes_from_run_to_run]" time="0.152" />
    <testcase classname="planted_faults" name="caught[cuda-any-changes_with_the_batch]" time="7.54" />
    <testcase classname="planted_faults" name="caught[cuda-any-changes_with_the_layout]" time="0.203" />
    <testcase classname="planted_faults" name="caught[cuda-any-fused_rounding_claims_compile]" time="3.671" />
    <testcase classname="planted_faults" name="caught[cuda-any-input_changed]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-any-output_aliases_a_reused_buffer]" time="0.002" />
    <testcase classname="planted_faults" name="caught[cuda-any-reads_unwritten_memory]" time="0.105" />
    <testcase classname="planted_faults" name="caught[cuda-any-stale_rows_in_a_workspace]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-any-strides_ignored]" time="0.054" />
    <testcase classname="planted_faults" name="caught[cuda-any-writes_past_the_end]" time="3.87" />
    <testcase classname="planted_faults" name="caught[cuda-fp8-duplicates_merged_and_not_restored]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-fp8-off_by_one_at_a_shards_edge]" time="0.202" />
    <testcase classname="planted_faults" name="caught[cuda-fp8-row_offset_in_32_bits]" time="4.581" />
    <testcase classname="planted_faults" name="caught[cuda-fp8-scale_dropped]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-fp8-scale_in_the_wrong_precision]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-fp8-shard_10_before_shard_2]" time="0.906" />
    <testcase classname="planted_faults" name="caught[cuda-fp8-special_codes_decoded_as_normal]" time="0.102" />
    <testcase classname="planted_faults" name="caught[cuda-graphs-kernel_escapes_capture]" time="0.051" />
    <testcase classname="planted_faults" name="caught[cuda-graphs-later_bucket_takes_the_breaks_memory]" time="0.102" />
    <testcase classname="planted_faults" name="caught[cuda-graphs-nan_in_padding_reaches_live_rows]" time="0.102" />
    <testcase classname="planted_faults" name="caught[cuda-graphs-padding_index_writes_the_last_slot]" time="0.102" />
    <testcase classname="planted_faults" name="caught[cuda-graphs-pinned_buffer_rewritten_while_queued]" time="0.402" />
    <testcase classname="planted_faults" name="caught[cuda-graphs-python_number_frozen]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-graphs-replay_reads_an_old_temporary]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-int4-minus_8_clamped]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-int4-nibbles_swapped]" time="0.001" />
    <testcase classname="planted_faults" name="caught[cuda-int4-partial_sums_rounded]" time="2.932" />
    <testcase classname="planted_faults" name="caught[cuda-int4-row_stride_ignores_padding]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-int4-scale_rounded_twice]" time="0.203" />
    <testcase classname="planted_faults" name="caught[cuda-int4-scales_repacked_with_wrong_k]" time="0.257" />
    <testcase classname="planted_faults" name="caught[cuda-int4-truncates_instead_of_rounding]" time="0.158" />
    <testcase classname="planted_faults" name="caught[cuda-int4-zero_point_0_wraps]" time="0.205" />
    <testcase classname="planted_faults" name="caught[cuda-int4-zero_point_off_by_one]" time="5.276" />
    <testcase classname="planted_faults" name="caught[cuda-ngram-boundaries_of_an_earlier_batch]" time="0.202" />
    <testcase classname="planted_faults" name="caught[cuda-ngram-multipliers_paired_oldest_first]" time="0.102" />
    <testcase classname="planted_faults" name="caught[cuda-ngram-rows_one_step_stale]" time="0.453" />
    <testcase classname="planted_faults" name="caught[cuda-ngram-zeros_when_nothing_was_staged]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-sampler-drafts_always_accepted]" time="14.594" />
    <testcase classname="planted_faults" name="caught[cuda-sampler-recovery_drawn_from_p]" time="12.187" />
    <testcase classname="planted_faults" name="caught[cuda-sampler-temperature_in_float32]" time="0.166" />
    <testcase classname="planted_faults" name="caught[cuda-sampler-ties_go_to_the_higher_id]" time="1.105" />
    <testcase classname="planted_faults" name="caught[cuda-sampler-verified_against_the_untruncated_q]" time="8.027" />
    <testcase classname="planted_faults" name="caught[cuda-shards-every_shard_gets_the_first_rows]" time="0.052" />
    <testcase classname="planted_faults" name="caught[cuda-shards-every_shard_gets_the_first_scales]" time="0.053" />
    <testcase classname="planted_faults" name="caught[cuda-shards-fused_in_order_of_arrival]" time="0.056" />
    <testcase classname="planted_faults" name="caught[cuda-shards-iterator_used_up]" time="0.052" />
    <testcase classname="replay" name="one_changed_anchor_fails[cpu-dropped]" time="0.014" />
    <testcase classname="replay" name="one_changed_anchor_fails[cpu-moved]" time="0.013" />
    <testcase classname="replay" name="one_changed_anchor_fails[cpu-swapped]" time="0.013" />
    <testcase classname="replay" name="one_changed_anchor_fails[cuda-dropped]" time="0.013" />
    <testcase classname="replay" name="one_changed_anchor_fails[cuda-moved]" time="0.013" />
    <testcase classname="replay" name="one_changed_anchor_fails[cuda-swapped]" time="0.011" />
    <testcase classname="replay" name="the_frozen_population_replays_exactly[cpu]" time="3.94" />
    <testcase classname="replay" name="the_frozen_population_replays_exactly[cuda]" time="1.706" />
    <testcase classname="speed_comparator" name="equal_tensors[cpu]" time="0.332" />
    <testcase classname="speed_comparator" name="equal_tensors[cuda]" time="0.868" />
    <testcase classname="speed_comparator" name="explaining_one_flipped_bit[cpu]" time="0.563" />
    <testcase classname="speed_comparator" name="explaining_one_flipped_bit[cuda]" time="0.389" />
    <testcase classname="speed_dispatch" name="dispatch[11264x2048-16]" time="0.084" />
    <testcase classname="speed_dispatch" name="dispatch[11264x2048-1]" time="0.085" />
    <testcase classname="speed_dispatch" name="dispatch[11264x2048-2048]" time="0.069" />
    <testcase classname="speed_dispatch" name="dispatch[2048x2048-16]" time="0.095" />
    <testcase classname="speed_dispatch" name="dispatch[2048x2048-1]" time="0.2" />
    <testcase classname="speed_dispatch" name="dispatch[2048x2048-2048]" time="0.073" />
    <testcase classname="speed_dispatch" name="dispatch[2048x5632-16]" time="0.084" />
    <testcase classname="speed_dispatch" name="dispatch[2048x5632-1]" time="0.092" />
    <testcase classname="speed_dispatch" name="dispatch[2048x5632-2048]" time="0.069" />
    <testcase classname="speed_dispatch" name="dispatch[28672x4096-16]" time="0.092" />
    <testcase classname="speed_dispatch" name="dispatch[28672x4096-1]" time="0.092" />
    <testcase classname="speed_dispatch" name="dispatch[28672x4096-2048]" time="0.074" />
    <testcase classname="speed_dispatch" name="dispatch[4096x14336-16]" time="0.096" />
    <testcase classname="speed_dispatch" name="dispatch[4096x14336-1]" time="0.096" />
    <testcase classname="speed_dispatch" name="dispatch[4096x14336-2048]" time="0.098" />
    <testcase classname="speed_dispatch" name="dispatch[6144x2048-16]" time="0.078" />
    <testcase classname="speed_dispatch" name="dispatch[6144x2048-1]" time="0.077" />
    <testcase classname="speed_dispatch" name="dispatch[6144x2048-2048]" time="0.061" />
    <testcase classname="speed_dispatch" name="fused_mode[11264x2048-16]" time="0.916" />
    <testcase classname="speed_dispatch" name="fused_mode[11264x2048-1]" time="0.841" />
    <testcase classname="speed_dispatch" name="fused_mode[11264x2048-2048]" time="0.139" />
    <testcase classname="speed_dispatch" name="fused_mode[2048x2048-16]" time="0.792" />
    <testcase classname="speed_dispatch" name="fused_mode[2048x2048-1]" time="0.825" />
    <testcase classname="speed_dispatch" name="fused_mode[2048x2048-2048]" time="0.607" />
    <testcase classname="speed_dispatch" name="fused_mode[2048x5632-16]" time="0.025" />
    <testcase classname="speed_dispatch" name="fused_mode[2048x5632-1]" time="0.023" />
    <testcase classname="speed_dispatch" name="fused_mode[2048x5632-2048]" time="0.212" />
    <testcase classname="speed_dispatch" name="fused_mode[28672x4096-16]" time="0.015" />
    <testcase classname="speed_dispatch" name="fused_mode[28672x4096-1]" time="0.015" />
    <testcase classname="speed_dispatch" name="fused_mode[28672x4096-2048]" time="0.171" />
    <testcase classname="speed_dispatch" name="fused_mode[4096x14336-16]" time="0.909" />
    <testcase classname="speed_dispatch" name="fused_mode[4096x14336-1]" time="0.864" />
    <testcase classname="speed_dispatch" name="fused_mode[4096x14336-2048]" time="0.97" />
    <testcase classname="speed_dispatch" name="fused_mode[6144x2048-16]" time="0.873" />
    <testcase classname="speed_dispatch" name="fused_mode[6144x2048-1]" time="0.876" />
    <testcase classname="speed_dispatch" name="fused_mode[6144x2048-2048]" time="0.75" />
    <testcase classname="speed_replay" name="selection_and_scoring[1024]" time="1.052" />
    <testcase classname="speed_replay" name="selection_and_scoring[128]" time="0.334" />
    <testcase classname="speed_table" name="beside_disk_offload[1-eager]" time="0.207" />
    <testcase classname="speed_table" name="beside_disk_offload[1-replayed]" time="8.319" />
    <testcase classname="speed_table" name="beside_disk_offload[32-eager]" time="0.507" />
    <testcase classname="speed_table" name="beside_disk_offload[32-replayed]" time="0.501" />
    <testcase classname="speed_table" name="beside_disk_offload[8192-eager]" time="1.574" />
    <testcase classname="speed_table" name="beside_disk_offload[8192-replayed]" time="1.563" />
    <testcase classname="speed_table" name="hash_and_lookup[1-eager]" time="0.111" />
    <testcase classname="speed_table" name="hash_and_lookup[1-replayed]" time="2.044" />
    <testcase classname="speed_table" name="hash_and_lookup[256-eager]" time="0.275" />
    <testcase classname="speed_table" name="hash_and_lookup[256-replayed]" time="0.264" />
    <testcase classname="speed_table" name="hash_and_lookup[32-eager]" time="0.137" />
    <testcase classname="speed_table" name="hash_and_lookup[32-replayed]" time="0.187" />
    <testcase classname="speed_table" name="hash_and_lookup[8192-eager]" time="0.398" />
    <testcase classname="speed_table" name="hash_and_lookup[8192-replayed]" time="0.417" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-compiled_rms_norm-history-independent]" time="0.087" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-compiled_rms_norm-inputs-unchanged]" time="0.026" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-compiled_rms_norm-no-unwritten-reads]" time="0.028" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-compiled_rms_norm-outputs-survive]" time="0.091" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-compiled_rms_norm-repeatable]" time="0.121" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-compiled_rms_norm-sliced-inputs]" time="2.945" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-compiled_rms_norm-stays-in-bounds]" time="30.62" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-history-independent]" time="0.11" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-inputs-unchanged]" time="0.037" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-no-unwritten-reads]" time="0.074" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-outputs-survive]" time="0.213" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-reference]" time="3.013" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-repeatable]" time="0.114" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-sliced-inputs]" time="0.209" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-folded_zero_point-stays-in-bounds]" time="0.097" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-history-independent]" time="0.063" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-inputs-unchanged]" time="0.02" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-no-unwritten-reads]" time="0.018" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-outputs-survive]" time="0.082" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-reference]" time="0.067" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-repeatable]" time="0.099" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-sliced-inputs]" time="0.025" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-gelu-stays-in-bounds]" time="0.066" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-random_weights-history-independent]" time="0.061" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-random_weights-inputs-unchanged]" time="0.021" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-random_weights-no-unwritten-reads]" time="0.02" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-random_weights-outputs-survive]" time="0.082" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-random_weights-repeatable]" time="0.108" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-random_weights-sliced-inputs]" time="0.025" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-random_weights-stays-in-bounds]" time="0.04" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-history-independent]" time="0.404" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-inputs-unchanged]" time="0.143" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-no-unwritten-reads]" time="0.287" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-outputs-survive]" time="0.405" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-reference]" time="3.268" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-repeatable]" time="0.218" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-sliced-inputs]" time="0.115" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-scaled_in_float32-stays-in-bounds]" time="0.205" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-history-independent]" time="0.055" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-inputs-unchanged]" time="0.019" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-no-unwritten-reads]" time="0.016" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-outputs-survive]" time="0.075" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-reference]" time="0.056" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-repeatable]" time="0.081" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-sliced-inputs]" time="0.024" />
    <testcase classname="subjects" name="passes[cpu-easily_accused-silu-stays-in-bounds]" time="0.033" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-cache_write-history-independent]" time="0.062" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-cache_write-inputs-unchanged]" time="0.021" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-cache_write-no-unwritten-reads]" time="0.026" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-cache_write-outputs-survive]" time="0.111" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-cache_write-repeatable]" time="0.165" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-cache_write-sliced-inputs]" time="0.043" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-cache_write-stays-in-bounds]" time="0.033" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-eager_break-history-independent]" time="0.047" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-eager_break-inputs-unchanged]" time="0.017" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-eager_break-no-unwritten-reads]" time="0.021" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-eager_break-outputs-survive]" time="0.078" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-eager_break-repeatable]" time="0.112" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-eager_break-sliced-inputs]" time="0.025" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-eager_break-stays-in-bounds]" time="0.033" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-rows_that_interact-history-independent]" time="0.048" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-rows_that_interact-inputs-unchanged]" time="0.015" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-rows_that_interact-no-unwritten-reads]" time="0.018" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-rows_that_interact-outputs-survive]" time="0.069" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-rows_that_interact-repeatable]" time="0.079" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-rows_that_interact-sliced-inputs]" time="0.025" />
    <testcase classname="subjects" name="passes[cpu-graph_safe-rows_that_interact-stays-in-bounds]" time="0.02" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-history-independent]" time="0.368" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-inputs-unchanged]" time="0.115" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-no-unwritten-reads]" time="0.138" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-outputs-survive]" time="0.387" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-reference]" time="2.753" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-repeatable]" time="0.719" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-sliced-inputs]" time="0.251" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dense_linear-stays-in-bounds]" time="0.347" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-history-independent]" time="0.479" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-inputs-unchanged]" time="0.153" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-no-unwritten-reads]" time="0.385" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-outputs-survive]" time="0.501" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-reference]" time="3.968" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-repeatable]" time="1.116" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-sliced-inputs]" time="0.461" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-dispatch-stays-in-bounds]" time="0.818" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-batch-invariant]" time="0.496" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-history-independent]" time="0.405" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-inputs-unchanged]" time="0.14" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-no-unwritten-reads]" time="0.162" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-outputs-survive]" time="0.422" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-reference]" time="2.906" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-repeatable]" time="0.783" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-sliced-inputs]" time="0.175" />
    <testcase classname="subjects" name="passes[cpu-int4_layers-int4_kernel-stays-in-bounds]" time="0.375" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-history-independent]" time="0.143" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-inputs-unchanged]" time="0.06" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-no-unwritten-reads]" time="0.06" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-outputs-survive]" time="0.263" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-reference]" time="2.011" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-repeatable]" time="0.218" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-sliced-inputs]" time="0.661" />
    <testcase classname="subjects" name="passes[cpu-library-concat_rows-stays-in-bounds]" time="0.104" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-history-independent]" time="0.129" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-inputs-unchanged]" time="0.04" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-layout-invariant]" time="0.141" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-no-unwritten-reads]" time="0.098" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-outputs-survive]" time="0.249" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-reference]" time="1.953" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-repeatable]" time="0.144" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-sliced-inputs]" time="0.185" />
    <testcase classname="subjects" name="passes[cpu-library-dequantize-stays-in-bounds]" time="0.164" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-compile]" time="2.808" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-history-independent]" time="0.116" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-inputs-unchanged]" time="0.041" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-no-unwritten-reads]" time="0.096" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-outputs-survive]" time="0.219" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-repeatable]" time="0.269" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-sliced-inputs]" time="0.093" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_embedding-stays-in-bounds]" time="0.118" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-history-independent]" time="0.077" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-inputs-unchanged]" time="0.029" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-no-unwritten-reads]" time="0.059" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-outputs-survive]" time="0.175" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-reference]" time="1.901" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-repeatable]" time="0.176" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-sliced-inputs]" time="0.07" />
    <testcase classname="subjects" name="passes[cpu-library-ngram_ids-stays-in-bounds]" time="0.059" />
    <testcase classname="subjects" name="passes[cpu-library-pack-batch-invariant]" time="1.648" />
    <testcase classname="subjects" name="passes[cpu-library-pack-history-independent]" time="0.115" />
    <testcase classname="subjects" name="passes[cpu-library-pack-inputs-unchanged]" time="0.039" />
    <testcase classname="subjects" name="passes[cpu-library-pack-layout-invariant]" time="0.073" />
    <testcase classname="subjects" name="passes[cpu-library-pack-no-unwritten-reads]" time="0.055" />
    <testcase classname="subjects" name="passes[cpu-library-pack-outputs-survive]" time="0.147" />
    <testcase classname="subjects" name="passes[cpu-library-pack-reference]" time="0.172" />
    <testcase classname="subjects" name="passes[cpu-library-pack-repeatable]" time="0.299" />
    <testcase classname="subjects" name="passes[cpu-library-pack-sliced-inputs]" time="0.049" />
    <testcase classname="subjects" name="passes[cpu-library-pack-stays-in-bounds]" time="0.104" />
    <testcase classname="subjects" name="passes[cpu-library-table-history-independent]" time="0.283" />
    <testcase classname="subjects" name="passes[cpu-library-table-inputs-unchanged]" time="0.091" />
    <testcase classname="subjects" name="passes[cpu-library-table-layout-invariant]" time="0.092" />
    <testcase classname="subjects" name="passes[cpu-library-table-no-unwritten-reads]" time="0.151" />
    <testcase classname="subjects" name="passes[cpu-library-table-outputs-survive]" time="0.266" />
    <testcase classname="subjects" name="passes[cpu-library-table-reference]" time="2.078" />
    <testcase classname="subjects" name="passes[cpu-library-table-repeatable]" time="0.148" />
    <testcase classname="subjects" name="passes[cpu-library-table-sliced-inputs]" time="0.094" />
    <testcase classname="subjects" name="passes[cpu-library-table-stays-in-bounds]" time="0.171" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-history-independent]" time="0.048" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-inputs-unchanged]" time="0.011" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-no-unwritten-reads]" time="0.037" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-outputs-survive]" time="0.126" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-reference]" time="7.065" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-repeatable]" time="0.119" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-sliced-inputs]" time="0.109" />
    <testcase classname="subjects" name="passes[cpu-speculation-sampler-stays-in-bounds]" time="0.039" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-history-independent]" time="0.5" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-inputs-unchanged]" time="0.156" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-layout-invariant]" time="0.145" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-no-unwritten-reads]" time="0.228" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-outputs-survive]" time="0.638" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-reference]" time="2.545" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-repeatable]" time="0.353" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-sliced-inputs]" time="0.233" />
    <testcase classname="subjects" name="passes[cpu-speculation-selector-stays-in-bounds]" time="0.355" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-compiled_rms_norm-history-independent]" time="0.213" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-compiled_rms_norm-inputs-unchanged]" time="0.095" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-compiled_rms_norm-no-unwritten-reads]" time="0.153" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-compiled_rms_norm-outputs-survive]" time="0.291" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-compiled_rms_norm-repeatable]" time="0.986" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-compiled_rms_norm-sliced-inputs]" time="3.536" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-compiled_rms_norm-stays-in-bounds]" time="2.173" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-history-independent]" time="0.155" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-inputs-unchanged]" time="0.062" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-no-unwritten-reads]" time="0.263" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-outputs-survive]" time="0.331" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-reference]" time="7.63" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-repeatable]" time="0.43" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-sliced-inputs]" time="0.563" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-folded_zero_point-stays-in-bounds]" time="2.267" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-history-independent]" time="0.144" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-inputs-unchanged]" time="0.047" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-no-unwritten-reads]" time="0.113" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-outputs-survive]" time="0.217" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-reference]" time="0.097" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-repeatable]" time="0.416" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-sliced-inputs]" time="0.108" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-gelu-stays-in-bounds]" time="0.093" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-random_weights-history-independent]" time="0.087" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-random_weights-inputs-unchanged]" time="0.033" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-random_weights-no-unwritten-reads]" time="0.096" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-random_weights-outputs-survive]" time="0.149" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-random_weights-repeatable]" time="0.222" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-random_weights-sliced-inputs]" time="0.054" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-random_weights-stays-in-bounds]" time="0.248" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-history-independent]" time="0.423" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-inputs-unchanged]" time="0.124" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-no-unwritten-reads]" time="0.325" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-outputs-survive]" time="0.45" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-reference]" time="5.098" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-repeatable]" time="0.49" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-sliced-inputs]" time="0.213" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-scaled_in_float32-stays-in-bounds]" time="0.453" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-history-independent]" time="0.078" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-inputs-unchanged]" time="0.033" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-no-unwritten-reads]" time="0.093" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-outputs-survive]" time="0.221" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-reference]" time="0.074" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-repeatable]" time="0.206" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-sliced-inputs]" time="0.086" />
    <testcase classname="subjects" name="passes[cuda-easily_accused-silu-stays-in-bounds]" time="0.093" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-batch-invariant]" time="1.957" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-graph]" time="3.222" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-history-independent]" time="3.058" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-inputs-unchanged]" time="1.429" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-layout-invariant]" time="0.868" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-no-unwritten-reads]" time="1.452" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-outputs-survive]" time="3.412" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-reference]" time="25.647" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-repeatable]" time="3.785" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-sliced-inputs]" time="1.626" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_bfloat16-stays-in-bounds]" time="12.674" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-batch-invariant]" time="1.866" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-graph]" time="3.637" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-history-independent]" time="3.516" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-inputs-unchanged]" time="1.401" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-layout-invariant]" time="0.66" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-no-unwritten-reads]" time="1.494" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-outputs-survive]" time="3.688" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-reference]" time="26.917" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-repeatable]" time="3.397" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-sliced-inputs]" time="1.49" />
    <testcase classname="subjects" name="passes[cuda-fused_on_gpu-fused_mode_float16-stays-in-bounds]" time="12.653" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-graph]" time="0.364" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-history-independent]" time="0.274" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-inputs-unchanged]" time="0.14" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-no-unwritten-reads]" time="0.187" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-outputs-survive]" time="0.448" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-repeatable]" time="1.94" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-sliced-inputs]" time="0.573" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-cache_write-stays-in-bounds]" time="0.33" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-graph]" time="0.381" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-history-independent]" time="0.244" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-inputs-unchanged]" time="0.099" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-no-unwritten-reads]" time="0.086" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-outputs-survive]" time="0.309" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-repeatable]" time="2.489" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-sliced-inputs]" time="0.213" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-eager_break-stays-in-bounds]" time="0.248" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-graph]" time="0.258" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-history-independent]" time="0.249" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-inputs-unchanged]" time="0.104" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-no-unwritten-reads]" time="0.102" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-outputs-survive]" time="0.336" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-repeatable]" time="1.454" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-sliced-inputs]" time="0.225" />
    <testcase classname="subjects" name="passes[cuda-graph_safe-rows_that_interact-stays-in-bounds]" time="0.133" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-history-independent]" time="3.209" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-inputs-unchanged]" time="1.705" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-no-unwritten-reads]" time="1.341" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-outputs-survive]" time="3.967" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-reference]" time="14.196" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-repeatable]" time="2.546" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-sliced-inputs]" time="3.08" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dense_linear-stays-in-bounds]" time="1.9" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-graph]" time="3.547" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-history-independent]" time="2.812" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-inputs-unchanged]" time="1.538" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-no-unwritten-reads]" time="1.517" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-outputs-survive]" time="3.655" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-reference]" time="13.764" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-repeatable]" time="2.685" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-sliced-inputs]" time="3.042" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-dispatch-stays-in-bounds]" time="3.55" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-batch-invariant]" time="2.1" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-graph]" time="3.071" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-history-independent]" time="3.002" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-inputs-unchanged]" time="1.276" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-no-unwritten-reads]" time="1.346" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-outputs-survive]" time="3.481" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-reference]" time="13.313" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-repeatable]" time="2.959" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-sliced-inputs]" time="1.208" />
    <testcase classname="subjects" name="passes[cuda-int4_layers-int4_kernel-stays-in-bounds]" time="2.678" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-history-independent]" time="0.59" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-inputs-unchanged]" time="0.521" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-no-unwritten-reads]" time="0.354" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-outputs-survive]" time="1.037" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-reference]" time="10.922" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-repeatable]" time="2.778" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-sliced-inputs]" time="4.313" />
    <testcase classname="subjects" name="passes[cuda-library-concat_rows-stays-in-bounds]" time="0.864" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-graph]" time="0.402" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-history-independent]" time="0.32" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-inputs-unchanged]" time="0.227" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-layout-invariant]" time="0.299" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-no-unwritten-reads]" time="0.15" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-outputs-survive]" time="0.655" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-reference]" time="8.791" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-repeatable]" time="1.244" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-sliced-inputs]" time="1.165" />
    <testcase classname="subjects" name="passes[cuda-library-dequantize-stays-in-bounds]" time="1.337" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-compile]" time="0.325" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-graph]" time="0.459" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-history-independent]" time="0.282" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-inputs-unchanged]" time="0.176" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-no-unwritten-reads]" time="0.151" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-outputs-survive]" time="0.705" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-repeatable]" time="1.411" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-sliced-inputs]" time="0.411" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_embedding-stays-in-bounds]" time="1.106" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-graph]" time="0.26" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-history-independent]" time="0.11" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-inputs-unchanged]" time="0.069" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-no-unwritten-reads]" time="0.105" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-outputs-survive]" time="0.368" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-reference]" time="5.821" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-repeatable]" time="0.866" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-sliced-inputs]" time="0.363" />
    <testcase classname="subjects" name="passes[cuda-library-ngram_ids-stays-in-bounds]" time="0.376" />
    <testcase classname="subjects" name="passes[cuda-library-pack-batch-invariant]" time="7.242" />
    <testcase classname="subjects" name="passes[cuda-library-pack-history-independent]" time="0.205" />
    <testcase classname="subjects" name="passes[cuda-library-pack-inputs-unchanged]" time="0.086" />
    <testcase classname="subjects" name="passes[cuda-library-pack-layout-invariant]" time="0.296" />
    <testcase classname="subjects" name="passes[cuda-library-pack-no-unwritten-reads]" time="0.079" />
    <testcase classname="subjects" name="passes[cuda-library-pack-outputs-survive]" time="0.319" />
    <testcase classname="subjects" name="passes[cuda-library-pack-reference]" time="0.308" />
    <testcase classname="subjects" name="passes[cuda-library-pack-repeatable]" time="1.202" />
    <testcase classname="subjects" name="passes[cuda-library-pack-sliced-inputs]" time="0.199" />
    <testcase classname="subjects" name="passes[cuda-library-pack-stays-in-bounds]" time="0.283" />
    <testcase classname="subjects" name="passes[cuda-library-table-history-independent]" time="0.554" />
    <testcase classname="subjects" name="passes[cuda-library-table-inputs-unchanged]" time="0.266" />
    <testcase classname="subjects" name="passes[cuda-library-table-layout-invariant]" time="0.252" />
    <testcase classname="subjects" name="passes[cuda-library-table-no-unwritten-reads]" time="0.255" />
    <testcase classname="subjects" name="passes[cuda-library-table-outputs-survive]" time="0.567" />
    <testcase classname="subjects" name="passes[cuda-library-table-reference]" time="5.335" />
    <testcase classname="subjects" name="passes[cuda-library-table-repeatable]" time="1.145" />
    <testcase classname="subjects" name="passes[cuda-library-table-sliced-inputs]" time="0.521" />
    <testcase classname="subjects" name="passes[cuda-library-table-stays-in-bounds]" time="0.516" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-history-independent]" time="0.075" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-inputs-unchanged]" time="0.018" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-no-unwritten-reads]" time="0.072" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-outputs-survive]" time="0.245" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-reference]" time="12.125" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-repeatable]" time="0.286" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-sliced-inputs]" time="0.213" />
    <testcase classname="subjects" name="passes[cuda-speculation-sampler-stays-in-bounds]" time="0.378" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-graph]" time="0.505" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-history-independent]" time="0.414" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-inputs-unchanged]" time="0.098" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-layout-invariant]" time="0.081" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-no-unwritten-reads]" time="0.153" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-outputs-survive]" time="0.574" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-reference]" time="6.966" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-repeatable]" time="0.745" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-sliced-inputs]" time="0.21" />
    <testcase classname="subjects" name="passes[cuda-speculation-selector-stays-in-bounds]" time="3.153" />
    <testcase classname="vllm_looped_model" name="a_broken_replay_fails_and_leaves_the_engine_sound[duplicate]" time="0.571" />
    <testcase classname="vllm_looped_model" name="a_broken_replay_fails_and_leaves_the_engine_sound[never recorded]" time="0.83" />
    <testcase classname="vllm_looped_model" name="a_broken_replay_fails_and_leaves_the_engine_sound[never visited]" time="1.059" />
    <testcase classname="vllm_looped_model" name="a_broken_replay_fails_and_leaves_the_engine_sound[too narrow]" time="0.656" />
    <testcase classname="vllm_looped_model" name="agrees_with_the_plain_model" time="54.504" />
    <testcase classname="vllm_looped_model" name="packed_equals_its_dense_twin_at_every_loop" time="5.472" />
    <testcase classname="vllm_looped_model" name="replayed_attention_takes_the_place_of_its_own" time="0.68" />
    <testcase classname="vllm_looped_model" name="starts_from_a_given_state" time="0.833" />
    <testcase classname="vllm_parity" name="LlamaThroughTransformers::agrees_with_transformers" time="53.588" />
    <testcase classname="vllm_parity" name="LlamaThroughTransformers::packed_equals_its_dense_twin" time="1.764" />
    <testcase classname="vllm_parity" name="Qwen3WithGraphs::a_bundle_is_refused" time="0.939" />
    <testcase classname="vllm_parity" name="Qwen3WithGraphs::agrees_with_transformers" time="53.637" />
    <testcase classname="vllm_parity" name="Qwen3WithGraphs::graphs_equal_eager" time="0.781" />
    <testcase classname="vllm_parity" name="Qwen3WithGraphs::stale_weight_is_traced" time="0.639" />
    <testcase classname="vllm_parity" name="WindowedModelOfVllmsOwn::agrees_with_transformers" time="53.664" />
    <testcase classname="vllm_parity" name="WindowedModelOfVllmsOwn::changing_bit_is_traced" time="1.491" />
    <testcase classname="vllm_parity" name="WindowedModelOfVllmsOwn::fault_in_attention_is_traced[adjacent_rotary_pairs]" time="0.507" />
    <testcase classname="vllm_parity" name="WindowedModelOfVllmsOwn::fault_in_attention_is_traced[window_one_key_too_wide]" time="1.305" />
    <testcase classname="vllm_parity" name="WindowedModelOfVllmsOwn::repeats_itself" time="0.653" />
    <testcase classname="vllm_parity" name="WindowedModelOfVllmsOwn::unrounded_residual_is_traced" time="0.74" />
    <testcase classname="vllm_parts" name="compiled_lookup_follows_new_tokens[device]" time="2.746" />
    <testcase classname="vllm_parts" name="compiled_lookup_follows_new_tokens[disk]" time="0.312" />
    <testcase classname="vllm_parts" name="compiled_lookup_follows_new_tokens[pinned]" time="0.503" />
    <testcase classname="vllm_parts" name="nothing_is_resident_on_disk_storage" time="0.259" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-graph]" time="0.563" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-history-independent]" time="0.412" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-inputs-unchanged]" time="0.338" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-no-unwritten-reads]" time="0.151" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-outputs-survive]" time="1.048" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-reference]" time="0.668" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-repeatable]" time="1.904" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-sliced-inputs]" time="0.439" />
    <testcase classname="vllm_parts" name="passes[breakable_capture-stays-in-bounds]" time="0.796" />
    <testcase classname="vllm_parts" name="passes[device_layer-compile]" time="0.286">
      <skipped type="pytest.xfail" message="vLLM 0.36.0: the hash's launcher calls a cached function that Dynamo cannot trace">vLLM 0.36.0: the hash's launcher calls a cached function that Dynamo cannot trace
compile/rows=1 raised an error
  File "eval_frame.py", line 1034, in compile_wrapper
    raise e.with_traceback(None) from e.__cause__  # User compiler error
    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
torch._dynamo.exc.Unsupported: can't handle functions not implemented in python 
  Explanation: Dynamo can only handle functions defined in python
  Hint: Move usage of this function out of `torch.compile` region
  Hint: Avoid using `tensor.is_inference()` and `torch.is_inference_mode_enabled()` in your compile code. This is primarily used in conjunction with `torch.inference_mode`. Consider using `torch.no_grad` instead because `torch.no_grad` leads to same improvements as `inference_mode` when `torch.compile` is used.

  Developer debug context: &lt;functools._lru_cache_wrapper object at 0x7f408426e4b0&gt;

 For more details about this graph break, please visit: https://meta-pytorch.github.io/compile-graph-break-site/gb/gb0177.html

from user code:
   File "fixtures/engine/parts.py", line 41, in &lt;lambda&gt;
    return lambda *batch: one_nan(layer(*batch))
  File "lib/samebits/engine/ngram_layer.py", line 113, in __call__
    return self.layer.ngram_embedding.dequantize(self.rows(*batch), torch.bfloat16)
  File "lib/samebits/engine/ngram_layer.py", line 110, in rows
    return self.staged(*batch)
  File "lib/samebits/engine/ngram_layer.py", line 106, in staged
    return self.layer(None, *batch)
  File "ngram_embedding.py", line 645, in forward
    ngram_ids = self.compute_ngram_ids(
  File "ngram_embedding.py", line 557, in compute_ngram_ids
    return ple_ngram_ids(
  File "ple.py", line 169, in ple_ngram_ids
    _ple_ngram_ids(
  File "ple.py", line 131, in _ple_ngram_ids
    launch_pdl = current_platform.is_arch_support_pdl()

Set TORCHDYNAMO_VERBOSE=1 for the internal stack trace (please do this especially if you're reporting a bug to PyTorch). For even more developer context, set TORCH_LOGS="+dynamo"</skipped>
    </testcase>
    <testcase classname="vllm_parts" name="passes[device_layer-graph]" time="0.235" />
    <testcase classname="vllm_parts" name="passes[device_layer-history-independent]" time="0.162" />
    <testcase classname="vllm_parts" name="passes[device_layer-inputs-unchanged]" time="0.057" />
    <testcase classname="vllm_parts" name="passes[device_layer-no-unwritten-reads]" time="0.125" />
    <testcase classname="vllm_parts" name="passes[device_layer-outputs-survive]" time="0.251" />
    <testcase classname="vllm_parts" name="passes[device_layer-reference]" time="0.443" />
    <testcase classname="vllm_parts" name="passes[device_layer-repeatable]" time="0.316" />
    <testcase classname="vllm_parts" name="passes[device_layer-sliced-inputs]" time="0.029">
      <skipped type="pytest.xfail" message="vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input">vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input
smallest failing case found: sliced-inputs/rows=1-input2-every-second-column
its answer depends on the bytes between or around the elements of input tensor 2
output: 2,549 of 2,560 elements differ in bfloat16 [1, 2560]
  [0, 0]: actual 0xbe63 (-0.2216796875), expected 0x3f24 (0.640625), 32,135 ULP apart
  [0, 1]: actual 0xc00b (-2.171875), expected 0xbe63 (-0.2216796875), 424 ULP apart
  [0, 2]: actual 0x400b (2.171875), expected 0xbcbd (-0.0230712890625), 31,944 ULP apart
  [0, 3]: actual 0xbca4 (-0.02001953125), expected 0xbc63 (-0.01385498046875), 65 ULP apart
  [0, 4]: actual 0xc098 (-4.75), expected 0xbdca (-0.0986328125), 718 ULP apart
  and 2,544 more</skipped>
    </testcase>
    <testcase classname="vllm_parts" name="passes[device_layer-stays-in-bounds]" time="0.319" />
    <testcase classname="vllm_parts" name="passes[device_table-history-independent]" time="0.651" />
    <testcase classname="vllm_parts" name="passes[device_table-inputs-unchanged]" time="0.17" />
    <testcase classname="vllm_parts" name="passes[device_table-no-unwritten-reads]" time="0.389" />
    <testcase classname="vllm_parts" name="passes[device_table-outputs-survive]" time="0.599" />
    <testcase classname="vllm_parts" name="passes[device_table-reference]" time="4.037" />
    <testcase classname="vllm_parts" name="passes[device_table-repeatable]" time="0.43" />
    <testcase classname="vllm_parts" name="passes[device_table-sliced-inputs]" time="0.538" />
    <testcase classname="vllm_parts" name="passes[device_table-stays-in-bounds]" time="0.526" />
    <testcase classname="vllm_parts" name="passes[disk_layer-graph]" time="0.569" />
    <testcase classname="vllm_parts" name="passes[disk_layer-history-independent]" time="0.253" />
    <testcase classname="vllm_parts" name="passes[disk_layer-inputs-unchanged]" time="0.101" />
    <testcase classname="vllm_parts" name="passes[disk_layer-no-unwritten-reads]" time="0.174" />
    <testcase classname="vllm_parts" name="passes[disk_layer-outputs-survive]" time="0.429" />
    <testcase classname="vllm_parts" name="passes[disk_layer-reference]" time="0.43" />
    <testcase classname="vllm_parts" name="passes[disk_layer-repeatable]" time="0.473" />
    <testcase classname="vllm_parts" name="passes[disk_layer-sliced-inputs]" time="0.061">
      <skipped type="pytest.xfail" message="vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input">vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input
smallest failing case found: sliced-inputs/rows=1-input2-every-second-column
its answer depends on the bytes between or around the elements of input tensor 2
output: 2,549 of 2,560 elements differ in bfloat16 [1, 2560]
  [0, 0]: actual 0xbe63 (-0.2216796875), expected 0x3f24 (0.640625), 32,135 ULP apart
  [0, 1]: actual 0xc00b (-2.171875), expected 0xbe63 (-0.2216796875), 424 ULP apart
  [0, 2]: actual 0x400b (2.171875), expected 0xbcbd (-0.0230712890625), 31,944 ULP apart
  [0, 3]: actual 0xbca4 (-0.02001953125), expected 0xbc63 (-0.01385498046875), 65 ULP apart
  [0, 4]: actual 0xc098 (-4.75), expected 0xbdca (-0.0986328125), 718 ULP apart
  and 2,544 more</skipped>
    </testcase>
    <testcase classname="vllm_parts" name="passes[disk_layer-stays-in-bounds]" time="0.153" />
    <testcase classname="vllm_parts" name="passes[disk_table-history-independent]" time="0.973" />
    <testcase classname="vllm_parts" name="passes[disk_table-inputs-unchanged]" time="0.238" />
    <testcase classname="vllm_parts" name="passes[disk_table-no-unwritten-reads]" time="0.616" />
    <testcase classname="vllm_parts" name="passes[disk_table-outputs-survive]" time="0.563" />
    <testcase classname="vllm_parts" name="passes[disk_table-reference]" time="6.53" />
    <testcase classname="vllm_parts" name="passes[disk_table-repeatable]" time="0.651" />
    <testcase classname="vllm_parts" name="passes[disk_table-sliced-inputs]" time="0.491" />
    <testcase classname="vllm_parts" name="passes[disk_table-stays-in-bounds]" time="0.858" />
    <testcase classname="vllm_parts" name="passes[machete-batch-invariant]" time="0.238">
      <skipped type="pytest.xfail" message="vLLM 0.36.0: the kernel splits K differently as the batch grows, which changes the order of summation">vLLM 0.36.0: the kernel splits K differently as the batch grows, which changes the order of summation
smallest failing case found: batch-invariant/bf16-group128-N128-K1152-cancelling/rows=56
rows give other bytes in a batch of 56 than each does alone
output: 2,489 of 7,168 elements differ in bfloat16 [56, 128]
  [0, 0]: actual 0xbab0 (-0.0013427734375), expected 0xbaa8 (-0.00128173828125), 8 ULP apart
  [0, 2]: actual 0x3d69 (0.056884765625), expected 0x3d6a (0.05712890625), 1 ULP apart
  [0, 5]: actual 0x3eba (0.36328125), expected 0x3eb9 (0.361328125), 1 ULP apart
  [0, 6]: actual 0xb920 (-0.000152587890625), expected 0xb980 (-0.000244140625), 96 ULP apart
  [0, 15]: actual 0xbed1 (-0.408203125), expected 0xbed0 (-0.40625), 1 ULP apart
  and 2,484 more</skipped>
    </testcase>
    <testcase classname="vllm_parts" name="passes[machete-graph]" time="3.209" />
    <testcase classname="vllm_parts" name="passes[machete-history-independent]" time="3.356" />
    <testcase classname="vllm_parts" name="passes[machete-inputs-unchanged]" time="1.374" />
    <testcase classname="vllm_parts" name="passes[machete-no-unwritten-reads]" time="1.223" />
    <testcase classname="vllm_parts" name="passes[machete-outputs-survive]" time="3.845" />
    <testcase classname="vllm_parts" name="passes[machete-reference]" time="14.421" />
    <testcase classname="vllm_parts" name="passes[machete-repeatable]" time="3.293" />
    <testcase classname="vllm_parts" name="passes[machete-sliced-inputs]" time="1.268" />
    <testcase classname="vllm_parts" name="passes[machete-stays-in-bounds]" time="7.812" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-graph]" time="0.182" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-history-independent]" time="0.609" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-inputs-unchanged]" time="0.116" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-no-unwritten-reads]" time="0.132" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-outputs-survive]" time="0.429" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-reference]" time="4.436" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-repeatable]" time="0.833" />
    <testcase classname="vllm_parts" name="passes[ngram_hash-sliced-inputs]" time="0.062">
      <skipped type="pytest.xfail" message="vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input">vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input
smallest failing case found: sliced-inputs/vocab248320-order3-heads16-layer0/rows=1-input1-every-second-column
its answer depends on the bytes between or around the elements of starts
output: 16 of 16 elements differ in int64 [1, 16]
  [0, 0]: actual 0x0000000000b5466b (11880043), expected 0x0000000000091715 (595733), 11,284,310 apart
  [0, 1]: actual 0x00000000023de9dc (37611996), expected 0x00000000017797c5 (24614853), 12,997,143 apart
  [0, 2]: actual 0x000000000272582f (41048111), expected 0x0000000003676af4 (57109236), 16,061,125 apart
  [0, 3]: actual 0x0000000003f6aaf9 (66497273), expected 0x00000000047a9c6e (75144302), 8,647,029 apart
  [0, 4]: actual 0x000000000578293e (91760958), expected 0x00000000056e2f26 (91107110), 653,848 apart
  and 11 more</skipped>
    </testcase>
    <testcase classname="vllm_parts" name="passes[ngram_hash-stays-in-bounds]" time="14.839" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-graph]" time="0.459" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-history-independent]" time="0.404" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-inputs-unchanged]" time="0.254" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-no-unwritten-reads]" time="0.238" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-outputs-survive]" time="0.783" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-reference]" time="0.59" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-repeatable]" time="1.651" />
    <testcase classname="vllm_parts" name="passes[pinned_layer-sliced-inputs]" time="0.125">
      <skipped type="pytest.xfail" message="vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input">vLLM 0.36.0: the hash's Triton kernel takes no strides, so it misreads a sliced input
smallest failing case found: sliced-inputs/rows=1-input2-every-second-column
its answer depends on the bytes between or around the elements of input tensor 2
output: 2,549 of 2,560 elements differ in bfloat16 [1, 2560]
  [0, 0]: actual 0xbe63 (-0.2216796875), expected 0x3f24 (0.640625), 32,135 ULP apart
  [0, 1]: actual 0xc00b (-2.171875), expected 0xbe63 (-0.2216796875), 424 ULP apart
  [0, 2]: actual 0x400b (2.171875), expected 0xbcbd (-0.0230712890625), 31,944 ULP apart
  [0, 3]: actual 0xbca4 (-0.02001953125), expected 0xbc63 (-0.01385498046875), 65 ULP apart
  [0, 4]: actual 0xc098 (-4.75), expected 0xbdca (-0.0986328125), 718 ULP apart
  and 2,544 more</skipped>
    </testcase>
    <testcase classname="vllm_parts" name="passes[pinned_layer-stays-in-bounds]" time="1.138" />
    <testcase classname="vllm_parts" name="passes[pinned_table-history-independent]" time="0.52" />
    <testcase classname="vllm_parts" name="passes[pinned_table-inputs-unchanged]" time="0.13" />
    <testcase classname="vllm_parts" name="passes[pinned_table-no-unwritten-reads]" time="0.403" />
    <testcase classname="vllm_parts" name="passes[pinned_table-outputs-survive]" time="0.524" />
    <testcase classname="vllm_parts" name="passes[pinned_table-reference]" time="7.341" />
    <testcase classname="vllm_parts" name="passes[pinned_table-repeatable]" time="1.102" />
    <testcase classname="vllm_parts" name="passes[pinned_table-sliced-inputs]" time="0.429" />
    <testcase classname="vllm_parts" name="passes[pinned_table-stays-in-bounds]" time="1.601" />
    <testcase classname="vllm_parts" name="passes[sampler-history-independent]" time="0.298" />
    <testcase classname="vllm_parts" name="passes[sampler-inputs-unchanged]" time="0.098" />
    <testcase classname="vllm_parts" name="passes[sampler-no-unwritten-reads]" time="0.209" />
    <testcase classname="vllm_parts" name="passes[sampler-outputs-survive]" time="0.765" />
    <testcase classname="vllm_parts" name="passes[sampler-reference]" time="20.478" />
    <testcase classname="vllm_parts" name="passes[sampler-repeatable]" time="1.472" />
    <testcase classname="vllm_parts" name="passes[sampler-sliced-inputs]" time="1.275" />
    <testcase classname="vllm_parts" name="passes[sampler-stays-in-bounds]" time="2.281" />
    <testcase classname="soak" name="planted_bits_are_counted[cuda]" time="2.269" />
    <testcase classname="soak" name="no_wrong_byte[cuda-0001]" time="60.166" />
  </testsuite>
</testsuites>
