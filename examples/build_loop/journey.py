"""Do as a new user would: try each `$ slugs ...` of the README, and expect the line below it.

It lies outside the copy, so no agent's tool can edit it. The first README's examples must hold too.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

readmes = Path(__file__).with_name("repo").joinpath("README.md").read_text() + Path("README.md").read_text()
for words, expected in dict.fromkeys(re.findall(r"^ *\$ slugs (.*)\n *(.*)", readmes, re.MULTILINE)):
    done = subprocess.run([sys.executable, "slugs.py", *shlex.split(words)], capture_output=True, text=True)
    if done.returncode or done.stdout.strip() != expected:
        sys.exit(f"`slugs {words}` should print {expected!r}, but gave: {done.stdout}{done.stderr}")
    print(f"ok: slugs {words}")
