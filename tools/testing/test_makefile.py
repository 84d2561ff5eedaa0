"""A plain `make KDIR=...` says what is wrong with a kernel or a toolchain that cannot serve."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from vm import CHECKOUT


def failing_make(*variables):
    done = subprocess.run(["make", *variables], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode != 0
    return done.stderr


@pytest.fixture
def headers(tmp_path):
    """A kernel's configuration without its Rust metadata, as Debian's headers have it."""
    shutil.copytree(Path(os.environ["KDIR"], "include/config"), tmp_path / "include/config")
    return tmp_path


def test_missing_kernel_is_explained(tmp_path):
    assert f"{tmp_path} is not a prepared kernel" in failing_make(f"KDIR={tmp_path}")


def test_kernel_without_rust_is_explained(headers):
    config = headers / "include/config/auto.conf"
    config.write_text(config.read_text().replace("CONFIG_RUST=y\n", ""))
    assert "without CONFIG_RUST" in failing_make(f"KDIR={headers}")


def test_missing_rust_metadata_is_explained(headers):
    message = failing_make(f"KDIR={headers}")
    assert "no Rust metadata" in message
    assert "modules_prepare" in message


def test_wrong_rustc_is_explained(tmp_path):
    other = tmp_path / "rustc"
    other.write_text("#!/bin/sh\necho rustc 1.2.3\n")
    other.chmod(0o755)
    message = failing_make(f"KDIR={os.environ['KDIR']}", f"RUSTC={other}")
    assert "wrong rustc" in message
    assert "rustc 1.2.3" in message
    assert subprocess.check_output(["rustc", "--version"], text=True).strip() in message
