"""A MkDocs hook that makes pages which were written for the repository's viewer work on the site.

A page links to source files, folders and the top-level Markdown files by relative paths. The site gets a page
under `repository/` for each of those, and the links are changed to lead there. MkDocs then checks them like
any other link, so one whose target does not exist fails the build.
"""

import os
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
COPIES = "repository/"
NOT_SEARCHED = "---\nsearch: {exclude: true}\n---\n"
# Code is matched too, so that what only looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|(?<=\]\()(?!\w+:|/)(?P<path>[^)#\s]+)", re.S)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each top-level Markdown file, and for all else outside docs/ that a page links to."""
    pages = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
    linked = {
        _target(page, match["path"])
        for page in pages
        for match in CODE_OR_LINK.finditer(page.read_text(encoding="utf-8"))
        if match["path"]
    }
    for path in sorted({*pages, *linked}):
        if _is_copied(path):
            copy = File.generated(
                config, _site_path(path), content=_as_page(path), inclusion=InclusionLevel.NOT_IN_NAV
            )
            files.append(copy)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri
    source = ROOT / here.removeprefix(COPIES) if here.startswith(COPIES) else DOCS / here
    if not source.is_file():  # The copy of a source file or a folder has no links.
        return markdown

    def adapt(match: re.Match[str]) -> str:
        if not match["path"]:
            # In a table, the repository's viewer needs `\|` even in code. MkDocs would show the backslash.
            in_table = markdown.startswith("|", markdown.rfind("\n", 0, match.start()) + 1)
            return match[0].replace(r"\|", "|") if in_table else match[0]
        target = _target(source, match["path"])
        if not (target.is_relative_to(DOCS) or _is_copied(target)):
            return match[0]  # MkDocs reports it as broken.
        return posixpath.relpath(_site_path(target), posixpath.dirname(here) or ".")

    return CODE_OR_LINK.sub(adapt, markdown)


def _target(page: Path, link: str) -> Path:
    return Path(os.path.normpath(page.parent / link))


def _is_copied(path: Path) -> bool:
    return path.exists() and path.is_relative_to(ROOT) and not path.is_relative_to(DOCS)


def _site_path(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"{COPIES}{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _as_page(path: Path) -> str:
    if path.is_dir():
        names = (one.name + "/" * one.is_dir() for one in path.iterdir() if one.name != "__pycache__")
        text = "\n".join(sorted(names))
    else:
        text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return NOT_SEARCHED + text if path.name == "README.md" else text  # The README repeats the manual.
    return f"{NOT_SEARCHED}# `{path.relative_to(ROOT)}`\n\n``````{path.suffix[1:]}\n{text}\n``````\n"
