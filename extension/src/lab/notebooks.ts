/** Everything that the extension holds for each open notebook. */
import type { IDocumentManager } from "@jupyterlab/docmanager";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { Signal } from "@lumino/signaling";
import type { Host } from "../view/host";
import type { Entry } from "./cells";
import { Fixes } from "./fixes";
import { jump } from "./jumping";
import { markCells } from "./marks";
import { NotebookReports } from "./reports";

export interface OpenNotebook {
  reports: NotebookReports;
  fixes: Fixes;
  hostFor(entry: Entry): Host;
}

export class Notebooks {
  /** Something changed in one of them. */
  readonly changed = new Signal<this, void>(this);
  private readonly open = new Map<NotebookPanel, OpenNotebook>();

  constructor(private readonly documents: IDocumentManager) {}

  all(): NotebookReports[] {
    return [...this.open.values()].map(({ reports }) => reports);
  }

  of(panel: NotebookPanel): OpenNotebook {
    return this.open.get(panel) ?? this.add(panel);
  }

  private add(panel: NotebookPanel): OpenNotebook {
    const reports = new NotebookReports(panel);
    const fixes = new Fixes(reports, this.documents);
    const hostFor = (entry: Entry): Host => ({
      jump: (site) => jump(reports, this.documents, entry, site),
      controls: (fix) => fixes.controls(entry, fix),
      newText: (fix, edit) => fixes.newText(entry, fix, edit),
    });
    const notebook = { reports, fixes, hostFor };
    this.open.set(panel, notebook);
    reports.changed.connect(() => {
      markCells(reports);
      this.changed.emit();
    });
    panel.disposed.connect(() => {
      this.open.delete(panel);
      this.changed.emit();
    });
    void panel.context.ready.then(() => reports.touch());
    return notebook;
  }
}
