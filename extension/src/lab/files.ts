/** The kernel names files by absolute paths, and JupyterLab by paths under the server's root. */
import { PageConfig } from "@jupyterlab/coreutils";
import type { IDocumentManager } from "@jupyterlab/docmanager";
import type { Origin } from "../report";
import { Refusal } from "./refusal";

function normalised(path: string): string {
  return path.replaceAll("\\", "/").replace(/^\/?([a-z]):/i, (_, drive: string) => `${drive.toUpperCase()}:`);
}

/** Null for a file that the server does not serve. */
export function serverPath(origin: Origin): string | null {
  // `serverRoot` abbreviates the home folder to "~".
  const uri = PageConfig.getOption("rootUri");
  const root = normalised(uri ? decodeURIComponent(new URL(uri).pathname) : PageConfig.getOption("serverRoot"));
  const [path, prefix] = [normalised(origin.path ?? ""), root.replace(/\/?$/, "/")];
  return path.startsWith(prefix) ? path.slice(prefix.length) : null;
}

/** Runs `write`, unless an editor holds unsaved text for one of the files, and then shows the new text. */
export async function withEditorsInStep<T>(
  documents: IDocumentManager,
  files: Origin[],
  write: () => Promise<T>,
): Promise<T> {
  const contextOf = (file: Origin) => {
    const path = serverPath(file);
    return path === null ? undefined : documents.findWidget(path, null)?.context;
  };
  const unsaved = files.find((file) => contextOf(file)?.model.dirty);
  if (unsaved) throw new Refusal(`${unsaved.label} has unsaved changes in its editor.`);
  const result = await write();
  for (const context of files.map(contextOf)) {
    if (context && !context.model.dirty) await context.revert();
  }
  return result;
}
