"""Resolve published Java artifacts with Maven."""

import subprocess
import tempfile
from pathlib import Path

from dev.testing.servers import find_program

BUILD_CLASSPATH_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath"


class ResolutionError(RuntimeError):
    pass


def resolve_classpath(pom_path, **properties):
    """Download the runtime dependencies of `pom_path` with the given Maven properties, and return their jar paths."""
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, "classpath")
        properties |= {"mdep.outputFile": output_path, "mdep.pathSeparator": "\t", "includeScope": "runtime"}
        command = [find_program("mvn"), "--batch-mode", "--quiet", "--file", pom_path, BUILD_CLASSPATH_GOAL]
        command += [f"-D{name}={value}" for name, value in properties.items()]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise ResolutionError(f"mvn exited with status {result.returncode} for {pom_path}:\n{result.stdout}")
        return [Path(jar_path) for jar_path in output_path.read_text().split("\t")]
