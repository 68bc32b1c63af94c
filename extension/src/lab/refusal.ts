/** Nothing was changed. The message tells the user why. */
export class Refusal extends Error {}

export function reasonOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
