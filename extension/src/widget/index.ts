/** The report as an anywidget, with the two-step Apply. The kernel's half is notebook/widget.py. */
import type { AnyModel, RenderProps } from "@anywidget/types";
import { parseReport } from "../report";
import type { Controls, Host, Message } from "../view/host";
import { ReportView, unreadable } from "../view/report";

type Phase = "open" | "pending" | "applying" | "applied" | "refused";

interface Traits {
  report: object;
  texts: (string | null)[][];
  outcome: { fix?: number; phase?: Phase; message?: string };
}

const TONES: Partial<Record<Phase, Message["tone"]>> = { applied: "done", refused: "refused" };
const WAITING = "Waiting for the kernel. If it was restarted, run the cell again for a fresh report, or use Copy.";

function render({ model, el }: RenderProps<Traits>): () => void {
  let view: ReportView | null = null;
  let asked: number | null = null;
  const send = (action: string, fix: number) => {
    asked = fix;
    model.send({ action, fix });
    view?.refresh();
  };
  const host: Host = {
    newText: (fix, edit) => model.get("texts")[fix]?.[edit] ?? null,
    controls: (fix) =>
      asked === fix ? { actions: [], message: { tone: "info", text: WAITING } } : controls(model, fix, send),
  };
  const draw = () => {
    const report = parseReport(model.get("report"));
    view = report && new ReportView(report, host);
    el.replaceChildren(view?.node ?? unreadable(null));
  };
  const answered = () => {
    asked = null;
    view?.refresh();
  };
  draw();
  model.on("change:report", draw);
  model.on("change:outcome", answered);
  return () => {
    model.off("change:report", draw);
    model.off("change:outcome", answered);
  };
}

function controls(model: AnyModel<Traits>, fix: number, send: (action: string, fix: number) => void): Controls {
  const outcome = model.get("outcome");
  const phase = (outcome.fix === fix && outcome.phase) || "open";
  const message = phase === "open" ? undefined : { tone: TONES[phase] ?? "info", text: outcome.message ?? "" };
  if (phase === "pending") {
    return { actions: [{ label: "Cancel", tooltip: "Forget this fix", run: () => send("cancel", fix) }], message };
  }
  if (phase === "applying" || phase === "applied") return { actions: [], message };
  const tooltip = "Record this fix. It takes effect when you run the cell again.";
  return { actions: [{ label: "Apply", tooltip, primary: true, run: () => send("apply", fix) }], message };
}

export default { render };
