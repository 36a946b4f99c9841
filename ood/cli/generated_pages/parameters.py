"""The Parameters page: each chapter's parameters and profiles."""

from ood.parameters import list_choices
from ood.report import format_markdown_table
from ood.runs.notebook import Notebook, Parameter


def render_parameters(notebooks: list[Notebook]) -> str:
    """Return a section for each notebook."""
    blocks = []
    for notebook in notebooks:
        rows = [
            [f"`{name}`", f"`{each.default}`", _describe_parameter(each)]
            for name, each in notebook.parameters.items()
        ]
        blocks += [f"## {notebook.name}", f"[{notebook.title}]({notebook.name}.ipynb)"]
        blocks.append(format_markdown_table(["Parameter", "Default", "Meaning"], rows))
        for name, profile in notebook.profiles.items():
            blocks.append(f"**{name}**: {profile['cost']}.")
            if values := "".join(f"{key}: {value}\n" for key, value in profile["values"].items()):
                blocks.append(f"```yaml\n{values}```")
    return "\n\n".join(blocks)


def _describe_parameter(parameter: Parameter) -> str:
    choices = ", ".join(f"`{choice}`" for choice in list_choices(parameter.annotation))
    return f"{parameter.meaning}<br>Allowed: {choices}" if choices else parameter.meaning
