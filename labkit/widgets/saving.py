"""What is saved with a notebook is what was shown, after a reload too."""

from pathlib import Path

import anywidget
import traitlets

from labkit.base.frontend import current_request


class SavedOutputs(anywidget.AnyWidget):
    """A plot's outputs, from its controls to its picture, which `saving.js` keeps in the plot's cell."""

    _esm = Path(__file__).with_suffix(".js").read_text()
    cell = traitlets.Unicode().tag(sync=True)
    outputs = traitlets.List[dict]().tag(sync=True)

    def __init__(self, bundles: list[dict]) -> None:
        cell = current_request().get("metadata", {}).get("cellId") or ""
        outputs = [{"output_type": "display_data", "data": data, "metadata": {}} for data in bundles]
        super().__init__(cell=cell, outputs=outputs)

    def show_picture(self, data: dict, metadata: dict) -> None:
        self.outputs = [*self.outputs[:-1], {**self.outputs[-1], "data": data, "metadata": metadata}]
