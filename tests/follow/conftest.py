import pytest
from support import MINI, Repo, Series


class Upstream(Repo):
    """The miniature project as a moving upstream.

    Its server reports the time `cost` for each request, so that no verdict on speed depends on the machine.
    """

    def __init__(self, path):
        super().__init__(path, MINI)
        self.edit("server/main.c", "double start = now();", "double cost = 1;")
        self.edit("server/main.c", "now() - start", "cost")
        self.first = self.commit({"src/llama.h": self.read("src/llama.h") + "#define KNOB 0\n"})

    def read(self, name):
        return (self.path / name).read_text()

    def edit(self, name, old, new, message="change"):
        assert self.read(name).count(old) == 1
        return self.commit({name: self.read(name).replace(old, new)}, message)

    def knob(self, definition, message="Turn the knob"):
        """Change a macro that only patches use."""
        return self.edit("src/llama.h", self.read("src/llama.h").splitlines()[-1], definition, message)

    def by_turns(self, one, other):
        """Code for the server, which then has one cost or the other, by turns from start to start."""
        flag = f'"{self.path.parent}/turn"'
        flip = f'unlink({flag}) ? (fclose(fopen({flag}, "w")), {one}) : {other}'
        return f"static double mine;\nif (!mine)\nmine = {flip};\ncost = mine;"

    def idle(self):
        return self.commit({}, "Nothing")


@pytest.fixture
def upstream(tmp_path):
    return Upstream(tmp_path / "upstream")


@pytest.fixture
def patches(upstream, tmp_path):
    return Series(tmp_path / "patches", lambda name: upstream.git("show", f"{upstream.first}:{name}"))


@pytest.fixture
def recipe(recipe, upstream):
    """Writes ./recipe.yaml on the moving upstream, with one small profile."""

    def write(source=None, **keys):
        keys.setdefault("models", {"m": {"fixture": "draft-q2_0"}})
        keys.setdefault("profiles", {"p": {"target": "m"}})
        keys["bench"] = {"rounds": 3, "tokens": 4, **keys.get("bench", {})}
        return recipe(
            "recipe", source={"repo": upstream.path, **(source or {"commit": upstream.first})}, **keys
        )

    return write
