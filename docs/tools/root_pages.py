"""A MkDocs hook that brings the pages at the repository's root into the site."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    for path in ROOT.glob("*.md"):
        text = path.read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, path.name, content=text))


def on_page_markdown(markdown, **context):
    for path in ROOT.glob("*.md"):
        markdown = markdown.replace(f"../{path.name}", path.name)
    return markdown
