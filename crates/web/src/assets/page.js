// Fetches the page again each second, and swaps in the parts that have changed.

const PAUSE_MS = 1000;
const PATIENCE_MS = 5000;

/**
 * Leaves alone a part in which the reader has selected text.
 * @param {Document} fresh
 * @returns {void}
 */
function adopt(fresh) {
  const selection = document.getSelection();
  for (const part of Array.from(fresh.querySelectorAll("main [id]"))) {
    const shown = document.getElementById(part.id);
    const isHeld = shown && selection && !selection.isCollapsed && selection.containsNode(shown, true);
    if (shown && !isHeld && !shown.isEqualNode(part)) {
      shown.replaceWith(part);
    }
  }
}

/** @returns {Promise<boolean>} Whether the daemon answered. */
async function refresh() {
  const giveUp = new AbortController();
  const timer = setTimeout(() => giveUp.abort(), PATIENCE_MS);
  try {
    const response = await fetch(location.pathname, { signal: giveUp.signal });
    adopt(new DOMParser().parseFromString(await response.text(), "text/html"));
    return response.ok;
  } catch {
    return false;
  } finally {
    clearTimeout(timer);
  }
}

/** @returns {Promise<void>} */
async function keepFresh() {
  if (!document.hidden) {
    const answered = await refresh();
    document.querySelectorAll("#stale").forEach((notice) => notice.toggleAttribute("hidden", answered));
  }
  setTimeout(keepFresh, PAUSE_MS);
}

setTimeout(keepFresh, PAUSE_MS);
