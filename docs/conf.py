"""Sphinx settings."""

from importlib.metadata import version as installed_version

project = "unbraid"
author = copyright = "The unbraid developers"
release = installed_version("unbraid")

extensions = ["cyclopts.sphinx_ext", "myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
html_theme = "furo"
default_role = "literal"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The tutorials carry their outputs from real data.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_rtype = False
