"""Takes the folders off absolute paths in text, where nothing marks the end of a path and a name may hold spaces."""

from __future__ import annotations

import os
import re
from contextlib import suppress

_LONGEST_NAME, _LONGEST_PATH = 255, 4096
_START = re.compile(
    r"""(?: (?<![\w.~)\]}*/-]) (?<!<user>) (?<!<host>) (?<!<secret>) (?!(?<=:)//)  # not within a word or a URL
          | (?<=[\s'"]-[A-Za-z]) | (?<=\\[nt]) | (?<=\[\dm) | (?<=\[\d\dm) | (?<=;\d\dm)  # -I/, \n/, after a colour
        ) (?:file://)? /(?=/?[^\s/])
      | (?<=://)/(?=/?[^\s/])  # unix:///, sqlite:////
    """,
    re.VERBOSE,
)
_WORD = r"[^\s/\"'`,;:()\[\]<>]+(?:'\w+)?"
_JOINING_WORD = r"(?:and|or|to|in|into|is|not|of|from|for|with|on|at|as|than|but|against|has|was|vs) "
# Up to four words, unless the first looks like a file or the next like the rest of a sentence.
_FOLDER_NAME = re.compile(
    rf"(?:{_WORD})?|(?![^ ]*\.[A-Za-z]\w*,? ){_WORD}(?:(?:,(?= [A-Z]))? (?!{_JOINING_WORD})(?:{_WORD}|\(\w+\))){{1,3}}"
)
_LAST_NAME = re.compile(r"[\w.-]*\w")
_HOMES = ("/home/", "/Users/")
_HOME_AFTER_DOTS = re.compile(r"(\.\./(?:home|Users)/)[\w.-]+")
_USUAL_ROOTS = {"Users", "data", "gpfs", "home", "lustre", "mnt", "nfs", "opt", "scratch", "srv", "tmp", "workspace"}


class PathShortener:
    """Paths below the current or the home folder become relative to it. Others keep their last part."""

    def __init__(self) -> None:
        known = [(os.path.expanduser("~"), "~/", "~")]
        with suppress(FileNotFoundError):  # the current folder may have been deleted
            known.insert(0, (os.getcwd(), "", "."))
        # Below / and /home lie other people's folders.
        self._known = [entry for entry in known if entry[0].startswith("/") and f"{entry[0]}/" not in ("//", *_HOMES)]

    def shorten(self, text: str, *, is_name: bool = False) -> str:
        """Returns the text with its paths shortened. A name such as /encoder/MatMul, which ONNX uses, is no path."""
        if "/" not in text:
            return text
        pieces, done, searched = [], 0, 0
        while found := _START.search(text, searched):
            start = found.end() - 1
            searched, replacement = self._folders_at(text, start)
            root = text[start + 1 : searched].partition("/")[0]
            if searched > start + 1 and (not is_name or root in _USUAL_ROOTS or os.path.isdir(f"/{root}")):
                pieces += [text[done : found.start()], replacement]
                done = searched
        return _HOME_AFTER_DOTS.sub(r"\1<user>", "".join([*pieces, text[done:]]))

    def _folders_at(self, text: str, start: int) -> tuple[int, str]:
        """Returns where the folders of the path at `start` end, and what stands for them."""
        for folder, below, itself in self._known:
            if text.startswith(folder, start):
                end = start + len(folder)
                if text.startswith("/", end):
                    return end + 1, below
                if not _LAST_NAME.match(text, end) and _end_of_folders(text, start) <= end:
                    return end, itself
        end = _end_of_folders(text, start)
        if end > start + 1 and not text[end : end + 1].strip(" \n'\":,)"):
            end = text.rindex("/", start, end - 1) + 1  # the last part of /srv/models/ is a folder
        if text[start:end].endswith(_HOMES) and (user := _LAST_NAME.match(text, end)):
            return user.end(), "<user>"
        return end, ""


def _end_of_folders(text: str, start: int) -> int:
    quote = text[start - 1 : start]
    closing = text.find(quote, start, start + _LONGEST_PATH) if quote in ("'", '"') else -1
    end = start + 1
    while (slash := text.find("/", end, end + _LONGEST_NAME + 1)) >= 0:
        name = text[end:slash]
        is_quoted = slash < closing and "\n" not in name and not name.endswith((" ", ":"))
        if not (is_quoted or _FOLDER_NAME.fullmatch(name) or _is_folder(text, start, slash)):
            break
        end = slash + 1
    return end


def _is_folder(text: str, start: int, end: int) -> bool:
    return end - start < _LONGEST_PATH and os.path.isdir(text[start:end])
