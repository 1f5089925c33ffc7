"""Project-wide checks: doctests, import rules, portability and the contents of the wheel."""

import ast
import doctest
import graphlib
import importlib
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

PACKAGES = ("app", "export", "models")


def test_docstring_examples_run():
    results = []
    for name in PACKAGES:
        package = importlib.import_module(f"gazecaps.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            results.append(doctest.testmod(importlib.import_module(module.name)))
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 0


def iterate_imports(path):
    """Yield the dotted name of each import in the file at `path`, with a trailing dot."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (f"{alias.name}." for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}." for alias in node.names)


@pytest.fixture(scope="module")
def imports(request):
    """Each import in the source, as a pair of the importing file and the imported name."""
    root = request.config.rootpath
    paths = (path for package in PACKAGES for path in (root / package).rglob("*.py"))
    return [
        (path.relative_to(root).as_posix(), name)
        for path in paths
        for name in iterate_imports(path)
    ]


@pytest.mark.parametrize(
    ("library", "allowed_paths"),
    [
        ("onnxruntime.(?!quantization|transformers.float16)", ("app/inference/runtime.py",)),
        ("onnxruntime.", ("app/inference/runtime.py", "export/onnx/quantisation.py")),
        ("PyQt6.", ("app/ui/",)),
        ("gazecaps.app.ui.", ("app/ui/", "app/cli/")),
        ("torch.", ("models/", "export/")),
        ("gazecaps.export.", ("export/", "app/cli/")),
        ("gazecaps.app.", ("export/", "app/")),
        ("gazecaps.models.(?!weights)", ("export/", "models/")),
    ],
)
def test_library_is_imported_only_by_allowed_packages(imports, library, allowed_paths):
    importers = [path for path, name in imports if re.match(library, name)]
    assert importers
    assert [path for path in importers if not path.startswith(allowed_paths)] == []


def test_packages_have_no_import_cycle(imports):
    def get_package(parts):
        return tuple(parts[:2] if parts[0] == "app" else parts[:1])

    graph = {}
    for path, name in imports:
        top_level_name, *parts = name.split(".")
        if top_level_name != "gazecaps" or parts[0] not in PACKAGES:
            continue
        importer = get_package(path.removesuffix(".py").split("/"))
        if get_package(parts) != importer:
            graph.setdefault(importer, set()).add(get_package(parts))
    order = [*graphlib.TopologicalSorter(graph).static_order()]
    assert (
        order.index(("app", "geometry"))
        < order.index(("app", "pipeline"))
        < order.index(("export",))
    )


def test_wheel_contains_every_file_under_one_package_and_runs(request, tmp_path):
    root = request.config.rootpath
    source = tmp_path / "source"
    shutil.copytree(
        root, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "runs")
    )
    build_command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        source,
    ]
    subprocess.run(build_command, cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    files = (
        path for package in PACKAGES for path in (source / package).rglob("*") if path.is_file()
    )
    expected = {f"gazecaps/{path.relative_to(source).as_posix()}" for path in files}
    assert names == expected | {"gazecaps/__init__.py", "gazecaps/py.typed"}

    code = "from gazecaps.app import cli; print(cli.__file__); cli.main()"
    arguments = ["bench", "--frames", "2", "--json", "--model", "fast", "--model", "paper"]
    output = subprocess.check_output(
        [sys.executable, "-c", code, *arguments], cwd=tmp_path / "site", text=True
    )
    module_path, report = output.split("\n", 1)
    assert module_path.startswith(str(tmp_path / "site"))
    assert [run["faces_per_frame"] for run in json.loads(report)["runs"]] == [1.0, 1.0]


def test_test_suite_is_collected_without_posix_only_names(request):
    command = [sys.executable, "-m", "tests.collect_without_posix"]
    process = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:]
