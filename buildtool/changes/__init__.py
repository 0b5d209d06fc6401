"""Finds what each patch changes in a build: its files, functions, lines and kernels.

The patched build is compared with the unpatched build of the same source, whatever the reference is. A unit whose
object file is the same in both is unchanged. The others are preprocessed before each patch and at the end, and
their syntax trees are compared. A line belongs to the last patch that changed it, and has its number in the final
tree.

Each kind of change has its own sign of having run:

- A statement has run if its line has. A macro changes each line that expands differently.
- A branch, a lambda or an arm of `?:`, `&&` or `||` that shares its line needs all of that line to run, except the
  failing half of an assertion.
- A constant, table, field, type or default argument needs a statement that names it to run, directly or through
  other constants.
- A deleted statement needs execution to pass the point where it stood. That never happens if it leaves an `if` with
  nothing to do, since the compiler drops the `if`. Leaving `;` or `(void) name;` counts as deleting.
- A compiler option changes each unit whose object changed, and any line of that unit will do.
- No run can show a linker option, a generated file, or the mere removal of a function or an `#include`. Such a
  change is listed only if the patch has no other code.
- Device code changes each kernel whose instructions, data, shared memory or launch bounds differ. The kernel must
  be launched, and must have changed for the arch of every card present. An instance that only gains template
  arguments is unchanged. If several patches change one unit's kernels, the unit is compiled between them. Device
  code in an unknown format is exit 5.
- Comments, layout, the value of `__LINE__`, and code that is compiled out or never instantiated change nothing.

A rewrite that compiles to the same instructions still counts as a change in the host code of a `.cu` file, and
between patches that change the same unit.

The changes choose the cases that `verify` adds. From each changed line or kernel, references are followed upward:

- Code in a back end belongs to the nearest `case GGML_OP_*` label, or to the nearest condition that tests for an
  operator. Code that more than 12 operators share names none.
- Code under a `GGML_TYPE_*` label or condition, in a type's traits, or in a kernel with a `ggml_type` argument
  belongs to that type, and gets only that type's operator tests. F32 and F16 don't count, and code that more than
  four types share names none.
- Code in `src/models`, or under an `LLM_ARCH_*` label or condition, belongs to that architecture. A base class
  gives all that use it, up to 16.
- Names with `mtp` point to multi-token prediction, and names with `allreduce`, `peer` or `split_mode` to several
  GPUs.

Names are matched by spelling, so a name that a macro pastes together is not followed. A missed operator can't make
a patch pass unseen, since the changed code still has to run.
"""
