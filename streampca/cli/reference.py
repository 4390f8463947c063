"""Print docs/settings.md from the settings' declarations."""

from streampca.settings import GROUPS, SHORT_FLAGS, flag

_INTRODUCTION = """# Settings

Each setting is a flag, a key in a `--config` file such as [configs/batch.toml](../configs/batch.toml), and, where it
has a meaning there, a parameter of `StreamingPCA`. A flag wins over the file. Each command takes from the file only
the keys that it has flags for. Lists are comma-separated, or TOML arrays."""


def page() -> str:
    lines = [_INTRODUCTION]
    for group in GROUPS:
        lines += ["", f"## {group.__name__}", "", group.__doc__ or "", ""]
        lines += ["| key | default | flag | what the flag does |", "| --- | --- | --- | --- |"]
        for name, field in group.model_fields.items():
            default = "" if field.default in (None, ()) else f"`{field.default}`"
            default = default.lower() if isinstance(field.default, bool) else default
            spelling = (f"`{SHORT_FLAGS[name]}`, " if name in SHORT_FLAGS else "") + f"`{flag(name)}`"
            lines.append(f"| `{name}` | {default} | {spelling} | {field.description} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
