"""Ships the start-up hook, which pyproject.toml cannot express."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = "_domainbed_daerm_hook"


class BuildWithHook(build_py):
    """Puts the hook, and the two files that make Python run it, at the top of site-packages.

    The hook is a module of its own there, so it still imports when an editable checkout has moved.
    """

    def run(self) -> None:
        """Build the package as usual, then add the three files."""
        super().run()
        root = Path(self.build_lib)
        if self.editable_mode:  # this build throws build_lib away, and points install_lib at the wheel's root
            root = Path(self.get_finalized_command("install").install_lib)
        root.mkdir(parents=True, exist_ok=True)
        shutil.copyfile("domainbed_daerm/plugin/hook.py", root / f"{HOOK}.py")
        (root / "domainbed_daerm.pth").write_text(f"import {HOOK}; {HOOK}.install()\n")
        (root / "domainbed_daerm.start").write_text(f"{HOOK}:install\n")  # Python 3.15 and later (PEP 829)


setup(cmdclass={"build_py": BuildWithHook})
