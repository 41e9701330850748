"""The folder of a comparison: two runs, and what is said about them."""

from pathlib import Path

from prefixflow.pipeline.errors import JobError


class ComparisonFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.off, self.on, self.figures = path / "off", path / "on", path / "compare.json"
        self._report = path / "report.html", path / "costs.parquet"
        self._findings = self.figures, *self._report

    def check(self, overwrite: bool) -> None:
        """Raises `JobError` if the folder holds anything else, or a finished comparison that is to stay."""
        path = self.path
        if path.exists() and not (path.is_dir() and set(path.glob("[!.]*")) <= {self.off, self.on, *self._findings}):
            raise JobError(f"{path} exists and is not a comparison: choose another folder with --output")
        if not overwrite and any(file.exists() for file in (*self._findings, self.on / "summary.json")):
            raise JobError(f"{path} holds a comparison: replace it with --overwrite, or choose another with --output")

    def drop_report(self) -> None:
        for file in self._report:
            file.unlink(missing_ok=True)
