"""The package list. All else is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

packages = find_packages(include=["envs*", "rewards*", "data_builders*", "verl_ext*"])
# config/ ships as verl_ext/config_files, so that the import name `config` stays the user's.
config_folders = [f"verl_ext.config_files.{name}" for name in find_namespace_packages("config")]
data_folders = find_namespace_packages(include=["envs.*.prompts", "verl_ext.*.assets"])

setup(
    packages=[*packages, *data_folders, "verl_ext.config_files", *config_folders],
    package_dir={"verl_ext.config_files": "config"},
    package_data={"": ["*.yaml", "*.jinja", "*.html", "*.css", "*.js"]},
)
