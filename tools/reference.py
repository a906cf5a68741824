"""python -m tools.reference: rewrites docs/reference/ops.md from the ops' specs and the plugins' manifests."""

import importlib
import inspect
from collections.abc import Iterable, Sequence

from opdock.runtime.plugins.manifest import ManifestEntry, read_manifest
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.schema.spec import CATALOGUE, OpSpec
from tools.pages import DOCS, table, with_sections
from tools.surface import FAMILIES, parameters

PAGE = DOCS / "reference/ops.md"
_SHORT = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int64": "i64", "int32": "i32", "int16": "i16"}


def _specs() -> list[OpSpec]:
    ours = [spec for spec in CATALOGUE.values() if spec.reference.__module__.startswith("opdock.")]
    return sorted(ours, key=lambda spec: (FAMILIES.index(spec.name.partition(".")[0]), spec.name))


def _code(words: Iterable[str]) -> str:
    return f"`{text}`" if (text := ", ".join(words)) else ""


def _support() -> str:
    paths = sorted(DOCS.parent.glob("plugins/*/src/*/opdock.toml"))
    entries = {path.parents[2].name: read_manifest(path).entries for path in paths}

    def cell(own: Sequence[ManifestEntry], op: str) -> str:
        kernels = sorted((entry for entry in own if entry.op == op), key=lambda entry: -entry.priority)
        return "<br>".join(
            f"{entry.name} ({entry.evidence}{', opt-in' * (entry.priority < 0)}): "
            + " ".join(short for name, short in _SHORT.items() if name in map(dtype_name, entry.dtypes))
            for entry in kernels
        )

    rows = [[f"`{spec.name}`", *(cell(own, spec.name) for own in entries.values())] for spec in _specs()]
    return table(("op", *entries), rows)


def _functions(family: str) -> str:
    module, rows = importlib.import_module(f"opdock.ops.{family}"), []
    for name in module.__all__:
        value = getattr(module, name)
        summary = (inspect.getdoc(value) or "").partition("\n")[0]
        rows.append((f"`{name}({', '.join(parameters(value))})`", summary))
    return table(("call", "gives"), rows)


def _kernels() -> str:
    rows = [
        (
            f"`{spec.name}`",
            _code(spec.names),
            _code([*spec.output_names, *spec.residuals]),
            _code(
                [*(f"grad_{name}" for name in spec.output_names if name not in spec.non_differentiable), *spec.saves]
                if spec.differentiable
                else ()
            ),
            _code(spec.gradient_names),
        )
        for spec in _specs()
    ]
    return table(("op", "forward takes", "returns", "backward takes", "returns"), rows)


def page() -> str:
    sections = {"support": _support(), "kernels": _kernels()} | {family: _functions(family) for family in FAMILIES}
    return with_sections(PAGE, sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
