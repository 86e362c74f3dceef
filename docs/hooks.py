"""What MkDocs needs beyond its settings. The pages stay readable in the repository as they are."""

import html
import re
import textwrap
from pathlib import Path
from typing import Any

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
CRAMPED = re.compile(r"<m[io]>(∼|log|exp|det)</m[io]>")  # the converter leaves no space around
OUTSIDE = re.compile(r"\]\((?:\.\./)+((?:examples|benchmarks|tests|torchbnp)/[\w/]+)\.py\)")


class FromSphinx(griffe.Extension):
    """Docstrings mark names and formulas as torch's do, and MkDocs reads Markdown."""

    def on_instance(self, *, obj: griffe.Object, **unused: Any) -> None:
        if obj.docstring is None:
            return
        text = re.sub(r":math:`([^`]+)`", r"$\1$", obj.docstring.value)
        text = re.sub(r":\w+:`(?:~[\w.]*\.)?([^`]+)`", r"`\1`", text)
        text = re.sub(
            r"\.\. math::\n+((?: +.+\n?)+)", lambda m: f"$$\n{textwrap.dedent(m[1])}$$\n", text
        )
        obj.docstring.value = re.sub(r"::\n", ":\n", text)


def on_files(files: Any, config: Any) -> Any:
    """Give a page to each source file that the manual links to."""
    pages = (page.content_string for page in files.documentation_pages())
    for name in sorted({name for text in pages for name in OUTSIDE.findall(text)}):
        code = (ROOT / f"{name}.py").read_text(encoding="utf-8")
        content = f"# {name}.py\n\n````python\n{code}````\n"
        files.append(File.generated(config, f"source/{name}.md", content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **unused: Any) -> str:
    up = "../" * page.file.src_uri.count("/")
    return OUTSIDE.sub(rf"]({up}source/\1.md)", markdown)


def on_page_content(page_html: str, **unused: Any) -> str:
    """Formulas become MathML, which a browser draws with no script and no network."""

    def drawn(match: re.Match[str]) -> str:
        latex = html.unescape(match[2]).replace(r"\sim", "∼")
        markup = convert(latex, display="block" if match[1] == "div" else "inline")
        return CRAMPED.sub(r'<mo lspace="0.2em" rspace="0.2em">\1</mo>', markup)

    return FORMULA.sub(drawn, page_html)
