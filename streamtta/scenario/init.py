"""`init` copies a bundled scenario, so that the user can edit it."""

import re
import textwrap
from pathlib import Path

from streamtta import bundled
from streamtta.errors import InputError, describe_unknown
from streamtta.files import PathLike, atomic_write, check_output, content_matches
from streamtta.scenario.document import INCLUDABLE


def init(name: str = "quickstart", out: PathLike = ".") -> list[Path]:
    """Copy a bundled scenario and its stream into a folder, and return the new files.

    Args:
        name: A bundled scenario, as `catalog` lists them.
        out: The folder to write to. An existing file with other content is never overwritten.

    >>> [path.name for path in streamtta.init("quickstart", "mine")]
    ['quickstart.yaml', 'quickstart-stream.yaml']
    """
    if (source := bundled.scenarios().get(name)) is None:
        raise InputError(describe_unknown("scenario", name, bundled.scenarios()))
    scenario, stream = Path(out, f"{name}.yaml"), Path(out, f"{name}-stream.yaml")
    texts = {scenario: ""}

    def replace_include(line: re.Match[str]) -> str:
        included = (source.parent / line[2]).read_text(encoding="utf-8")
        if line[1] != "stream":
            return f"{line[1]}:\n" + textwrap.indent(included.rstrip(), "  ")
        texts[stream] = included
        return f"stream: {stream.name}"

    original = source.read_text(encoding="utf-8")
    includes = rf"^({'|'.join(INCLUDABLE)}): (\S+\.yaml)$"
    texts[scenario] = re.sub(includes, replace_include, original, flags=re.M)
    for path, text in texts.items():
        check_output(path, content_matches(rb"\A%b\Z" % re.escape(text.encode())))
    for path, text in texts.items():
        with atomic_write(path) as file:
            file.write(text.encode())
    return list(texts)
