// Calls to the server. Their addresses are relative, so each carries the token.

export class Refusal extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if the server did not answer.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} path
 * @param {object} [fields] With any, it is a POST.
 * @returns {Promise<any>}
 */
export async function call(path, fields) {
  let response;
  try {
    response = await fetch(path, fields && { method: "POST", body: JSON.stringify(fields) });
  } catch {
    throw new Refusal("torchsal review does not answer", 0);
  }
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  const cause =
    response.status === 403 ? "torchsal review was started again: open its new address" : "the server failed";
  throw new Refusal(error ?? cause, response.status);
}

/** @param {unknown} error */
export function causeOf(error) {
  return error instanceof Error ? error.message : String(error);
}
