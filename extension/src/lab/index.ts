import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { IDocumentManager } from "@jupyterlab/docmanager";
import { IEditorTracker } from "@jupyterlab/fileeditor";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { addCommands } from "./commands";
import { markFile } from "./marks";
import { Notebooks } from "./notebooks";
import { RANK, rendererFactory } from "./renderer";
import { Sidebar } from "./sidebar";

function activate(
  app: JupyterFrontEnd,
  rendermime: IRenderMimeRegistry,
  tracker: INotebookTracker,
  documents: IDocumentManager,
  palette: ICommandPalette | null,
  editors: IEditorTracker | null,
  restorer: ILayoutRestorer | null,
): void {
  const notebooks = new Notebooks(documents);
  rendermime.addFactory(rendererFactory(notebooks), RANK);
  tracker.widgetAdded.connect((_, panel) => notebooks.of(panel));
  if (editors) followFiles(editors, notebooks);

  const sidebar = new Sidebar(tracker, notebooks);
  app.shell.add(sidebar, "right", { rank: 500 });
  restorer?.add(sidebar, sidebar.id);
  addCommands(app, sidebar, palette);
}

function followFiles(editors: IEditorTracker, notebooks: Notebooks): void {
  notebooks.changed.connect(() => editors.forEach(({ content }) => markFile(content, notebooks.all())));
  editors.widgetAdded.connect((_, { context }) => {
    context.model.contentChanged.connect(() => notebooks.all().forEach((notebook) => notebook.touch()));
    context.saveState.connect((_, state) => {
      const reported = notebooks.all().filter((notebook) => notebook.entries().length);
      if (state === "completed") reported.forEach((notebook) => void notebook.askKernel());
    });
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "inplace-check:plugin",
  description: "Shows the reports of inplace-check, and applies their fixes.",
  autoStart: true,
  requires: [IRenderMimeRegistry, INotebookTracker, IDocumentManager],
  optional: [ICommandPalette, IEditorTracker, ILayoutRestorer],
  activate,
};

export default plugin;
