// Keeps a cell's outputs, which are what a notebook saves, the same as the plot that is on show.
// JupyterLab runs this whenever it meets the widget, so also after a reload, when the page has forgotten
// which output the kernel's updates are for, and may have only the outputs of an earlier save.
const VIEW = "application/vnd.jupyter.widget-view+json";

async function initialize({model}) {
  const manager = model.widget_manager;
  await manager.context?.ready;
  const findCell = () => [...(manager.context?.model?.cells ?? [])].find(cell => cell.id === model.get("cell"));
  const viewsIn = cell => cell.outputs.toJSON().map(output => output.data?.[VIEW]?.model_id);
  const placeIn = cell => viewsIn(cell).indexOf(model.get("outputs")[0].data[VIEW].model_id);

  function putControlsBack(cell) {
    // Another plot of the same cell may have come back first.
    if (!viewsIn(cell).some(id => id && manager.has_model(id))) cell.outputs.clear();
    cell.trusted = true;  // All that it now holds comes from the running kernel.
    model.get("outputs").forEach(output => cell.outputs.add(output));
  }

  function updatePicture() {
    const cell = findCell(), outputs = model.get("outputs"), picture = outputs.at(-1);
    if (!cell?.outputs || placeIn(cell) < 0) return;
    const place = placeIn(cell) + outputs.length - 1;
    if (cell.outputs.get(place)?.data["image/png"] !== picture.data["image/png"]) cell.outputs.set(place, picture);
  }

  const cell = findCell();
  if (cell?.outputs && placeIn(cell) < 0 && cell.executionState !== "running") putControlsBack(cell);
  updatePicture();
  model.on("change:outputs", updatePicture);
}

export default {initialize};
