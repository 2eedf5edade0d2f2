"""A MkDocs hook that makes the API pages from docstrings, for the names that docs/api.md lists.

It reads live objects, as `help` does, since settings and their texts are inherited through
dataclasses, and one entry under "Args:" may describe several arguments.
"""

import functools
import importlib
import inspect
import re
import textwrap

from mkdocs.structure.files import File
from public_names import MEMBERS, NAME_LIST, SECTIONS, UNNAMED, Section

RESULTS = Section("", "Other objects", list(UNNAMED))
PROPERTIES = (property, functools.cached_property)
WIDTH = 76


def on_config(config):
    pages = next(entry["API"] for entry in config.nav if "API" in entry)
    pages += [{section.title: path_of(section)} for section in [*SECTIONS, RESULTS]]


def on_files(files, config):
    for section in [*SECTIONS, RESULTS]:
        entries = [entry(section, name, x) for name, x in objects_of(section).items()]
        text = "\n\n".join([f"# {section.title}", *entries])
        files.append(File.generated(config, path_of(section), content=text))


def on_page_markdown(markdown, page, **context):
    """In api.md, each list of names becomes a table of links."""
    if page.file.src_uri != "api.md":
        return markdown
    tables = map(index, SECTIONS)
    return NAME_LIST.sub(lambda _: next(tables), markdown)


def path_of(section):
    return f"api/{re.sub(r'[ .]', '-', section.title.lower().removeprefix('netkiln.'))}.md"


def objects_of(section):
    if section is RESULTS:
        return UNNAMED
    module = importlib.import_module(section.namespace)
    return {name: getattr(module, name) for name in section.names}


@functools.cache
def links():
    """For each public class, a link to its entry from another page of the API."""
    return {
        x: f"[`{name}`](../{path_of(section)}#{name})"
        for section in SECTIONS
        for name, x in objects_of(section).items()
        if inspect.isclass(x)
    }


def table(headings, rows):
    lines = [f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows]]
    return "\n".join(lines) if rows else ""


def index(section):
    rows = [
        (f"[`{name}`]({path_of(section)}#{name})", prose(x.__doc__.partition("\n")[0]))
        for name, x in objects_of(section).items()
    ]
    return table(["Name", "Is"], rows)


def entry(section, name, thing):
    anchor = re.sub(r"\W+", "-", name).strip("-")
    parts = [f"## `{name}` {{#{anchor}}}"]
    is_error = inspect.isclass(thing) and issubclass(thing, BaseException)
    if callable(thing) and not is_error and section is not RESULTS:
        parts.append(signature(f"{section.namespace}.{name}", thing))
    parts.append(described(thing))
    if is_error:
        parts.append(f"Bases: {', '.join(f'`{x.__name__}`' for x in thing.__bases__)}.")
    elif base := next((x for x in getattr(thing, "__mro__", ())[1:] if x in links()), None):
        parts.append(f"Base: {links()[base]}.")
    return "\n\n".join([*parts, *members(anchor, thing)])


def members(anchor, cls):
    found = {name: getattr(cls, name, None) for name in MEMBERS.get(cls, ())}
    texts = {x: inspect.getdoc(y) for x, y in found.items() if isinstance(y, PROPERTIES)}
    methods = [name for name, x in found.items() if inspect.isroutine(x) and name not in texts]
    if attributes := [name for name in found if name not in methods]:
        yield f"Attributes: {', '.join(f'`{name}`' for name in attributes)}."
    yield table(["Attribute", "Is"], [(f"`{x}`", prose(y)) for x, y in texts.items() if y])
    for name in methods:
        yield f"### `{name}` {{#{anchor}.{name}}}"
        yield signature(name, found[name])
        yield described(found[name])


def parameters_of(thing):
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # a module, or a subclass of a built-in type
        return []
    return [x for x in found if x.name != "self"]


class Shown(str):
    """A default as one would write it."""

    def __repr__(self):
        return str(self)


def signature(name, thing):
    def bare(parameter):
        default = parameter.default
        if inspect.isroutine(default):
            default = Shown(default.__name__)
        elif default is not parameter.empty and repr(default).startswith("<"):
            default = Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    name = re.sub(r"^netkiln(?!\.(spark|sklearn))", "nk", name)
    text = str(inspect.Signature([bare(x) for x in parameters_of(thing)]))
    if len(name + text) > WIDTH:
        lines = textwrap.wrap(text[1:-1], WIDTH - 4, break_on_hyphens=False)
        text = "(\n" + textwrap.indent("\n".join(lines), "    ") + "\n)"
    return f"```python\n{name}{text}\n```"


def described(thing):
    """A docstring as Markdown: its text, its arguments with the inherited ones, its examples."""
    text, examples = [], []
    for paragraph in (inspect.getdoc(thing) or "").split("\n\n"):
        if paragraph.startswith(">>>"):
            examples.append(f"```pycon\n{paragraph}\n```")
        elif paragraph.startswith(" "):
            text.append(f"```python\n{textwrap.dedent(paragraph)}\n```")
        elif not paragraph.startswith("Args:"):
            text.append(prose(paragraph))
    return "\n\n".join([*text, table(["Argument", "Is"], list(arguments(thing))), *examples])


def arguments(thing):
    left = {x.name for x in parameters_of(thing)}
    for owner in thing.__mro__ if inspect.isclass(thing) else [thing]:
        block = (inspect.getdoc(owner) or "").partition("Args:\n")[2].partition("\n\n")[0]
        for names, text in re.findall(r"^ {4}([\w*, ]+): (.*(?:\n {5,}.*)*)", block, re.MULTILINE):
            names = re.findall(r"\w+", names)
            if owner is thing or left.intersection(names):
                yield ", ".join(f"`{x}`" for x in names), prose(text)
                left -= set(names)


def prose(text):
    """One line in which only `code` is markup, since formulas are full of * and |."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = [re.sub(r"[*_|<>&\[\]{}\\#]", lambda x: f"&#{ord(x[0])};", x) for x in parts[::2]]
    return "".join(parts)
