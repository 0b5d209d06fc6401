"""Builds the chat page with npm from the tree's own lock file, and puts it where the tree's CMake embeds it."""

import os
import posixpath
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.builder import compilers, managed_tools
from buildtool.errors import BuildError
from buildtool.source.gitstore import GitStore
from buildtool.state import integrity, store
from buildtool.system import diagnosis, process

_FORMAT = 1
_LOCK_FILE = "package-lock.json"
_OUTPUT_FOLDER = "dist"
_PREBUILT_PAGES = ("server/public/index.html", "server/public/index.html.gz")
_NODE_PACKAGE = "nodejs=24"  # installed from conda-forge if the machine's own Node.js won't do
_WRONG_NODE = "EBADENGINE"  # npm's error code for a Node.js that the packages don't accept
# These variables say how to reach the registry. The lock file's hashes decide what comes from it.
_NPM_VARIABLE = re.compile(
    r"npm_\w+|\w+_proxy|NODE_AUTH_TOKEN|NODE_EXTRA_CA_CERTS|SSL_CERT_\w+", re.IGNORECASE
)
_NO_PAGE_HINT = "Remove build.web_ui. The server's --path can serve a page that was built elsewhere."


@dataclass(frozen=True)
class ChatPage:
    """Everything that decides the content of a chat page."""

    app: str  # the folder with the page's lock file
    folder: str  # the app's folder, or a folder above it with the libraries that the app imports
    sources: str  # the git tree of `folder`
    number: int  # the build number, which the page shows

    @property
    def key(self) -> str:
        """Return the digest under which the built page is stored."""
        return store.digest_json([_FORMAT, self.app, self.folder, self.sources, self.number])[:24]


def has_prebuilt_page(files: Iterable[str]) -> bool:
    """Return whether these files of a tree include a finished page, which every build of its server embeds."""
    return any(path.endswith(_PREBUILT_PAGES) for path in files)


def find_chat_page(git: GitStore, tree: str, number: int) -> ChatPage | None:
    """Return the page that a tree can build, or None if the tree already holds a finished page."""
    location = git.read_memo("page", _FORMAT, tree)
    if location is None:
        location = _locate_sources(git, tree)
        git.write_memo(location, "page", _FORMAT, tree)
    if not location:
        return None
    app, folder, sources = location
    return ChatPage(app, folder, sources, number)


def _locate_sources(git: GitStore, tree: str) -> list[str]:
    """Return the `app`, `folder` and `sources` of a tree's page, or an empty list if the page is prebuilt."""
    files = set(git.list_files(tree))
    if has_prebuilt_page(files):
        return []
    folders_with_lock = [posixpath.dirname(path) for path in files if path.endswith(f"/{_LOCK_FILE}")]
    apps = sorted(folder for folder in folders_with_lock if f"{folder}/CMakeLists.txt" in files)
    if len(apps) != 1:
        raise BuildError(
            f"build.web_ui needs one folder with a {_LOCK_FILE} and a CMakeLists.txt, "
            f"and this tree has {', '.join(apps) or 'none'}.",
            _NO_PAGE_HINT,
            id="web-ui-sources-not-found",
        )
    app = apps[0]

    # The app may import libraries beside it, so take the highest folder that holds no C or C++ code.
    code_files = [path for path in files if path.endswith((".c", ".cpp"))]
    folder = app
    while True:
        parent = posixpath.dirname(folder)
        if not parent or any(path.startswith(f"{parent}/") for path in code_files):
            break
        folder = parent
    return [app, folder, git.run_for_text("rev-parse", f"{tree}:{folder}")]


def add_page_to_tree(git: GitStore, tree: str, page: ChatPage) -> str:
    """Return the tree with the page's files added. They are built if the store lacks them."""
    contents = {}
    for name, path in _get_built_files(git, page).items():
        contents[f"{page.app}/{_OUTPUT_FOLDER}/{name}"] = path.read_bytes()
    return git.edit_tree(tree, contents)


def list_page_inputs(git: GitStore, page: ChatPage) -> set[str]:
    """Return the files of the tree that the page is built from."""
    return {f"{page.folder}/{path}" for path in git.list_files(page.sources)}


def check_page_is_embedded(git: GitStore, page: ChatPage, artifacts: Iterable[Path]) -> None:
    """Raise `BuildError` unless a program or library of the build names the page's files.

    A tree whose CMake doesn't find the page builds without it, and doesn't fail.
    """
    longest_name = os.fsencode(max(_get_built_files(git, page), key=len))
    if not any(longest_name in path.read_bytes() for path in artifacts):
        raise BuildError(
            f"The chat page was built, but this tree's CMake did not take it from {page.app}/{_OUTPUT_FOLDER}.",
            _NO_PAGE_HINT,
            id="web-ui-not-embedded",
        )


def _get_built_files(git: GitStore, page: ChatPage) -> dict[str, Path]:
    """Return the stored files of the page by their relative names, after building the page if necessary."""
    entry = store.mark_in_use(store.home() / "pages" / page.key)
    with store.named_lock(f"page-{page.key}", "the chat page"):
        if not integrity.is_intact(entry):
            with store.scratch_folder("page") as scratch:
                integrity.move_into_store(_build_page(git, page, scratch), entry)
    # `gc` takes the folder's modification time as the time of its last use.
    os.utime(entry)
    return {str(path.relative_to(entry)): path for path in sorted(entry.rglob("*")) if path.is_file()}


def _build_page(git: GitStore, page: ChatPage, scratch: Path) -> Path:
    """Build the page from nothing but the sources in its key, and return the folder of its files."""
    source_folder = scratch / "tree" / page.folder
    source_folder.mkdir(parents=True)
    git.check_out(page.sources, source_folder, scratch / "index")
    app_folder = scratch / "tree" / page.app
    output_folder = app_folder / _OUTPUT_FOLDER
    log = store.create_log("page")
    shutil.rmtree(output_folder, ignore_errors=True)

    with events.step("Install the chat page's locked packages"):
        search_path = _install_packages(app_folder, log)
    with events.step("Build the chat page"):
        env = compilers.build_environment() | {
            "PATH": search_path,
            "LLAMA_UI_OUT_DIR": str(output_folder),
            "LLAMA_BUILD_NUMBER": str(page.number),
            "GIT_CEILING_DIRECTORIES": str(scratch),
        }
        result = process.run_logged(["npm", "run", "build"], log, env=env, cwd=app_folder)

    hint = f"Fix the patch or the pinned commit that changed {page.folder}, or remove build.web_ui."
    if not result.ok:
        raise diagnosis.make_command_error(
            BuildError, "The chat page did not build", result.output, hint, log, id="web-ui-build-failed"
        )
    if not (output_folder / "index.html").is_file():
        raise BuildError(
            f"Building the chat page wrote no {page.app}/{_OUTPUT_FOLDER}/index.html.",
            hint,
            id="web-ui-output-missing",
            log=log,
        )
    return output_folder


def _install_packages(app_folder: Path, log: Path) -> str:
    """Install the packages of the lock file, and return a PATH with a Node.js that they accept."""
    search_path = os.pathsep.join(os.get_exec_path())
    result = _run_npm_ci(app_folder, search_path, log)
    if _needs_other_node(result):
        node_folder = managed_tools.install_conda_package(_NODE_PACKAGE)
        if node_folder:
            search_path = f"{node_folder}{os.pathsep}{search_path}"
            result = _run_npm_ci(app_folder, search_path, log)

    if _needs_other_node(result):
        required_versions = result.output.partition("Required: ")[2].partition("\n")[0]
        raise BuildError(
            f"The chat page needs Node.js and npm {required_versions}".strip() + ".",
            "Put a suitable Node.js on PATH, or install micromamba so that buildtool can set up Node.js.",
            id="web-ui-needs-node",
            log=log,
        )
    if not result.ok:
        error_lines = [line for line in result.output.splitlines() if line.lower().startswith("npm err")]
        raise BuildError(
            f"Can't install the chat page's locked packages: {' '.join(error_lines[:4])[:600]}",
            f"Check npm's access to its registry, and any patch to package.json or {_LOCK_FILE}.",
            id="web-ui-install-failed",
            log=log,
        )
    return search_path


def _run_npm_ci(app_folder: Path, search_path: str, log: Path) -> process.ProcessResult:
    """Run `npm ci` with this PATH. A missing npm gives the same failure as an unsuitable Node.js."""
    if not shutil.which("npm", path=search_path):
        return process.ProcessResult(127, _WRONG_NODE)
    env = compilers.build_environment()
    env |= {name: value for name, value in os.environ.items() if _NPM_VARIABLE.fullmatch(name)}
    env["PATH"] = search_path
    command = ["npm", "ci", "--engine-strict", "--include=dev", "--no-audit", "--no-fund"]
    return process.run_logged(command, log, env=env, cwd=app_folder)


def _needs_other_node(result: process.ProcessResult) -> bool:
    return not result.ok and _WRONG_NODE in result.output
