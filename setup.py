"""For tools that ask for this file. The settings are in pyproject.toml."""

from setuptools import setup

setup()
