"""Compiles a git tree of llama.cpp into a folder of programs in the store.

A build's key covers the patched tree, the commit, the programs, the CMake options and the files that they name, the
real compilers behind any wrapper, the toolkit, the optional libraries that were found (OpenSSL, OpenMP, curl and
NCCL), the kernel selection, the chat page's sources, and the CPU if the build is native.

A build also records the hash of every file outside the tree that CMake, the compilers or the linker read, including
the system's. For a folder that -I or -L names, it records which headers and libraries are directly in it, since a
new one can hide another. A stored build is used only while all of these, and its own files, are unchanged. A source
with `.incbin` is compiled again whenever the tree changes. Three inputs are not seen: files outside the tree that
the assembler includes, profile data, and the linker's inputs if the recipe sets its own
CMAKE_<LANG>_LINKER_LAUNCHER.

Builds with the same options share a workspace, in which only the files that differ are rewritten. Between
workspaces, the compiler cache does the sharing. After configuring, a build fails if its compile commands don't show
the CUDA, arch, graphs and portable CPU code that were asked for. It downloads nothing but the chat page's locked
packages.
"""
