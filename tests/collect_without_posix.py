"""Collect the test suite without the standard library's names that Windows lacks."""

import os
import signal
import sys

import pytest

PROJECT_PACKAGES = ("gazecaps", "benchmarks", "tests")
POSIX_MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")
POSIX_OS_NAMES = (
    *("chown", "fork", "getegid", "geteuid", "getgid", "getloadavg", "getpgid", "getuid"),
    *("killpg", "mkfifo", "nice", "sched_getaffinity", "sched_setaffinity", "setsid"),
    *("statvfs", "sysconf", "uname", "wait", "wait4", "O_NOFOLLOW", "O_NONBLOCK", "WNOHANG"),
)
WINDOWS_SIGNALS = ("SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM")


def collect_tests():
    return pytest.main(["--collect-only", "-qq"])


def unload_project_modules():
    for name in list(sys.modules):
        if name.split(".")[0] in PROJECT_PACKAGES:
            del sys.modules[name]


def remove_posix_names():
    for name in POSIX_MODULES:
        sys.modules[name] = None  # Importing it now raises ImportError.
    for name in POSIX_OS_NAMES:
        vars(os).pop(name, None)
    for name in signal.Signals.__members__.keys() - WINDOWS_SIGNALS:
        delattr(signal, name)


if __name__ == "__main__":
    # The first collection imports the third-party libraries, which need POSIX on this platform.
    collect_tests()
    unload_project_modules()
    remove_posix_names()
    sys.exit(collect_tests())
