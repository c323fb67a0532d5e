"""Load a task's Jinja prompt templates, any of which a user's folder may replace."""

from collections.abc import Mapping
from pathlib import Path

import jinja2
import jinja2.meta
import jinja2.sandbox

from envs.core.errors import UserError, suggestion


class Prompts:
    def __init__(self, built_in: Path, variables: Mapping[str, set[str]], replacements: Path | None = None) -> None:
        """Check all templates now, not in the middle of a run. `variables` names each one and what it is given."""
        files = {name: built_in / f"{name}.jinja" for name in variables}
        if replacements is not None:
            found = sorted(replacements.glob("*.jinja"))
            if not found:
                raise UserError(f"{replacements} holds no .jinja file. The templates are: {', '.join(variables)}.")
            for file in found:
                if file.stem not in variables:
                    raise UserError(f"{file} replaces no template.{suggestion(file.stem, variables)}")
                files[file.stem] = file
        self._templates = {name: _compile(file, variables[name]) for name, file in files.items()}

    def render(self, template: str, **values: object) -> str:
        return self._templates[template].render(**values).strip()


def _compile(file: Path, variables: set[str]) -> jinja2.Template:
    jinja = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    try:
        source = file.read_text(encoding="utf-8-sig")
        unknown = jinja2.meta.find_undeclared_variables(jinja.parse(source)) - variables
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.message}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    if unknown:
        raise UserError(f"{file} uses {', '.join(sorted(unknown))}, but is given only: {', '.join(sorted(variables))}.")
    template = jinja.from_string(source)
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow for a ChainMap.
    return template
