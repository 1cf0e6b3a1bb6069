"""Translate Numba's IR to LLVM IR, for functions that do no reference counting.

Numba keeps each variable that two blocks use in stack memory, and loads the whole variable at each
use. For a nested tuple of arrays, LLVM then spends most of its time removing those loads. Here a
variable that is assigned once is an LLVM value.
"""

import collections
from typing import Any

from numba.core import analysis, ir, lowering, typed_passes
from numba.core.compiler_machinery import register_pass


def _find_register_variables(blocks: dict[int, Any]) -> set[str]:
    """Return the variables with one assignment, which precedes and dominates all their uses."""
    assignment_labels = collections.defaultdict(list)
    for label, block in blocks.items():
        for assignment in block.find_insts(ir.Assign):
            assignment_labels[assignment.target.name].append(label)
    definition_labels = {
        name: labels[0] for name, labels in assignment_labels.items() if len(labels) == 1
    }
    register_names = definition_labels.keys() - analysis.must_use_alloca(blocks)
    dominators = analysis.compute_cfg_from_blocks(blocks).dominators()
    # `usemap` has the variables that a block reads before it assigns them.
    for label, used_names in analysis.compute_use_defs(blocks).usemap.items():
        for name in used_names & register_names:
            definition_label = definition_labels[name]
            # Blocks are lowered in the order of their labels.
            if definition_label >= label or definition_label not in dominators.get(label, ()):
                register_names.remove(name)
    return register_names


class _RegisterLower(lowering.Lower):
    """Lowers a function that has no `del` instructions. The method names are Numba's."""

    def _find_singly_assigned_variable(self) -> None:
        self._singly_assigned_vars = _find_register_variables(self.func_ir.blocks)
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_block(self, block: Any) -> None:
        """Lower `block`, without the base class's error context for each instruction."""
        for instruction in block.body:
            self.loc = instruction.loc
            self.lower_inst(instruction)


@register_pass(mutates_CFG=True, analysis_only=False)
class RegisterLowering(typed_passes.NativeLowering):
    """The compiler pass that replaces Numba's `NativeLowering`."""

    _name = "fastgd_register_lowering"
    lowering_class = _RegisterLower
