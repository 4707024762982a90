"""One module of a checkpoint, as a safetensors file."""

import itertools
import json
import math
import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lockstep.checkpoint.storage import Reader
from lockstep.errors import CheckpointError, listed, notice
from lockstep.kernels.pieces import reconciled
from lockstep.params.masters import HALVES


class Export:
    """Making one chooses the tensors, and reads none of them.

    Attributes:
        numbers: The stored tensor of each name. Tied weights are written under each of theirs.
    """

    def __init__(self, reader: Reader, entry: str | None, dtype: torch.dtype | None) -> None:
        self._reader, self._dtype = reader, dtype
        entries = reader.manifest["entries"]
        self._modules = {name: each for name, each in entries.items() if each["kind"] == "module"}
        self.entry = self._choose(entry)
        tables = self._modules[self.entry]
        self.numbers = {name: variants[0]["is"] for name, variants in tables["tensors"].items()}
        if differing := [repr(n) for n, variants in tables["tensors"].items() if len(variants) > 1]:
            if reader.manifest["grid"][::2] != [1, 1]:
                raise CheckpointError(
                    f"{listed(differing)} differed between the ranks of a model that was split by "
                    "hand, so they have no one value. Load it on its ranks, and export from there."
                )
            notice(f"{listed(differing)} differed between ranks. Exporting the first rank's.")
        if tables["values"]:
            notice(f"safetensors cannot hold {listed(map(repr, tables['values']))}: left out.")
        self._masters = self._find_masters()

    @property
    def bytes_to_read(self) -> int:
        numbers = [*self.numbers.values()]
        numbers += [self._masters[n][0][0] for n in numbers if n in self._masters and self._dtype]
        forms = map(self._reader.form, numbers)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)

    def write(self, file: Path) -> None:
        """Write the file, with one tensor in memory at a time."""
        # The library wants all tensors at once, so it gets memory that was never touched, which
        # takes no room. The values then go to the places that it has given them.
        blank = {
            name: torch.empty(self._reader.form(n)[0], dtype=self._dtype_of(n), device="cpu")
            for name, n in self.numbers.items()
        }
        try:
            safetensors.torch.save_file(blank, file, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"safetensors cannot write to {file.parent}: {error}") from None
        with file.open("r+b") as out:
            header = json.loads(out.read(int.from_bytes(out.read(8), "little")))
            start = out.tell()
            for name in (name for name, tensor in blank.items() if tensor.numel()):
                out.seek(start + header[name]["data_offsets"][0])
                out.write(self._values(name).view(-1).view(torch.uint8).numpy().data)
            out.flush()
            os.fsync(out.fileno())

    def _choose(self, entry: str | None) -> str:
        if entry is None and len(self._modules) == 1:
            return next(iter(self._modules))
        if entry is None or entry not in self._modules:
            found = listed(map(repr, self._modules))
            cure = f"Choose one of {found} with --entry." if found else "Save the module itself."
            problem = f"no module {entry!r}" if entry else f"{len(self._modules)} modules"
            raise CheckpointError(f"{self._reader.path} has {problem}. {cure}")
        return entry

    def _find_masters(self) -> dict[int, list[tuple[int, bool]]]:
        """The masters under each stored weight's name, each with whether no other weight has it."""
        entries = self._reader.manifest["entries"].values()
        tables = [each["tensors"] for each in entries if each["kind"] == "optimizer"]
        found: dict[int, list[tuple[int, bool]]] = {}
        for entry, module in self._modules.items():
            for name, (weight, *_) in module["tensors"].items():
                shape, dtype = self._reader.form(weight["is"])
                namesakes = [
                    m["tensors"][name][0] for m in self._modules.values() if name in m["tensors"]
                ]
                keys = {name: all(each == weight for each in namesakes), f"{entry}:{name}": True}
                for table, (key, is_sure) in itertools.product(tables, keys.items()):
                    for master in table.get(f"state/{key}/master", [])[:1]:
                        if dtype in HALVES and self._reader.form(master["is"])[0] == shape:
                            found.setdefault(weight["is"], []).append((master["is"], is_sure))
        return found

    def _dtype_of(self, number: int) -> torch.dtype:
        own = self._reader.form(number)[1]
        return self._dtype if self._dtype is not None and own.is_floating_point else own

    def _values(self, name: str) -> Tensor:
        values = weight = self._reader.whole(number := self.numbers[name])
        dtype = self._dtype_of(number)
        for master_number, is_sure in (
            self._masters.get(number, []) if dtype != weight.dtype else []
        ):
            master = self._reader.whole(master_number).float()
            # A master counts where it rounds to the weight: elsewhere the weight has been edited.
            if is_sure or torch.equal(master.to(weight.dtype), weight):
                values = reconciled(master, weight)
                break
        result = values.to(dtype)
        narrowed = dtype != values.dtype and torch.finfo(dtype).max < torch.finfo(values.dtype).max
        if narrowed and (values.float().nan_to_num(0, 0, 0).abs() > torch.finfo(dtype).max).any():
            raise CheckpointError(
                f"{name!r} has values too large for {dtype}. Choose another --dtype."
            )
        return result
