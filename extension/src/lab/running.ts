import type { ICellModel } from "@jupyterlab/cells";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import { call } from "./kernel";

/** Runs the cells in order, and the last one under the check, loading the extension in the kernel if needed. */
export async function runChecked(panel: NotebookPanel, cells: ICellModel[]): Promise<void> {
  const run = (models: ICellModel[]) => {
    const widgets = models.flatMap((model) => panel.content.widgets.find((cell) => cell.model === model) ?? []);
    return NotebookActions.runCells(panel.content, widgets, panel.sessionContext);
  };
  const [earlier, checked] = [cells.slice(0, -1), cells[cells.length - 1]];
  await panel.sessionContext.ready;
  if (earlier.length && !(await run(earlier))) return;
  await call(panel.sessionContext, "check_next", { cell_id: checked.id });
  await run([checked]);
}
