"""One line turns a subject into tests of your own pytest run.

pytest examples/test_in_your_suite.py
"""

import torch

import samebits

softmax = samebits.Subject(
    build=lambda device: torch.nn.Softmax(dim=1),
    inputs=lambda rows, generator: (torch.randn(rows, 1000, generator=generator),),
    formula=lambda x: x.exp() / x.exp().sum(dim=1, keepdim=True),
)

test_softmax = samebits.tests_for(softmax)
