"""Measuring which of the changed code ran.

Host lines are counted in a side build, which has gcov's counters. CUDA kernels are listed by a tracer.

The tracer is loaded through CUDA_INJECTION64_PATH into the very binaries that are compared, and has CUPTI report
each launch, also into a graph. The CUPTI of each installed toolkit that suits the cards and the driver is tried,
and then NVIDIA's wheels.

The side build is made from the build's own commands and objects, with counters only in the units that hold changed
code, including the host code of `.cu` files. It is compiled at -O0, except for the CPU's kernels, and costs about
as much as compiling the patches. It only counts: the verdict comes from the binaries that are published.

Once every case has passed, the side build replays them, the cheapest first, until the rule is met. A full plan also
counts the basic case of each of the user's profiles. What any profile or variant reaches counts, and so do loading,
warming up and shutting down. A `case` label has run when the statements under it have, even by another label.

A variant's basic case adds to the counters of the same case without the variant, so a line may run half in each.
A constant that device code uses needs no host statement to run if the patch changes a kernel in the constant's file.

No server calls llama.cpp's functions for training, so a patch's lines in them are left out. They are kept if the
patch has no other lines, or if the series changes any line that names such a function.

Without gcov, or if the side build fails, host code is reported as "can't tell". That passes only the rule `any`.
"""
