"""The roles that are settled before any row is read: by the options, the layout or a column's name."""

from forerec.data.names import (
    CRITEO_DENSE,
    CRITEO_SPARSE,
    LABEL_NAMES,
    find_columns,
    fold,
    is_unnamed,
    listing,
)
from forerec.data.options import DataOptions
from forerec.data.readers.files import File, open_source
from forerec.data.schema import Column, Role
from forerec.errors import InputError


def declare_columns(file: File, options: DataOptions) -> tuple[list[str], dict[str, Column]]:
    """The first file's columns, and those of them whose role is settled, the label first."""
    hints = [options.label] if options.label else LABEL_NAMES
    wanted = {fold(name) for name in (*hints, *options.dense, *options.sparse)}
    source = open_source(file.path, wanted, options.encoding)
    names = list(dict.fromkeys([*source.names, *file.partition]))
    remedy = "" if source.has_names else " It has no header line, so they are named by position."
    if options.label is not None:
        (label,), reason = find_columns([options.label], names, file.path, remedy), "given"
    else:
        likely = [name for name in names if fold(name) == "label"] or [
            n for n in names if fold(n) in LABEL_NAMES
        ]
        if len(likely) != 1:
            raise InputError(f"{file.path}: name the label with --label. It has {listing(names)}.{remedy}")
        label, reason = likely[0], "named like a label"
    if options.positive_from is not None:
        reason += f"; positive from {options.positive_from:g}"
    declared = {label: Column(label, "label", reason)}
    overrides: dict[Role, tuple[str, ...]] = {
        "dense": options.dense,
        "sparse": options.sparse,
        "ignored": options.ignore,
    }
    for role, given in overrides.items():
        for name in find_columns(given, names, file.path, remedy):
            if declared.setdefault(name, Column(name, role, "given")).role != role:
                raise InputError(
                    f"column {name!r} cannot be both {declared[name].role} and {role}. Choose one."
                )
    if {*CRITEO_DENSE, *CRITEO_SPARSE} <= set(names):
        for name in (*CRITEO_DENSE, *CRITEO_SPARSE):
            declared.setdefault(
                name, Column(name, "dense" if name in CRITEO_DENSE else "sparse", "Criteo layout")
            )
    for name in filter(is_unnamed, names):
        declared.setdefault(name, Column(name, "ignored", "has no name, like a row index"))
    return names, declared
