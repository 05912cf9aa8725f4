// The box in which a request is written, with its attached files.
import { fill, h } from "../dom.js";

export function composer(submit, cancel) {
  let files = [];
  const attach = (added) => {
    files = [...new Map([...files, ...added].map((file) => [file.name, file])).values()];
    const remove = (file) => () => ((files = files.filter((other) => other !== file)), attach([]));
    fill(
      chips,
      files.map((file) =>
        h("button.chip", { type: "button", title: "Remove", onclick: remove(file) }, file.name, " ×"),
      ),
    );
    picker.value = "";
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.requestSubmit();
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    if (sendButton.hidden || sendButton.disabled || !input.value.trim()) return;
    const form = new FormData();
    form.append("text", input.value);
    files.forEach((file) => form.append("files", file));
    sendButton.disabled = true;
    await submit(form).finally(() => (sendButton.disabled = false));
    // Cleared only now, so that a refused request is not lost.
    [input.value, files] = ["", []];
    attach([]);
  };
  const ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  };
  const input = h("textarea", {
    rows: 2,
    "aria-label": "Message",
    placeholder: "Enter sends. Shift+Enter starts a new line.",
    onkeydown,
  });
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: () => attach(picker.files) });
  const chips = h("div.row.grow");
  const sendButton = h("button.primary", "Send");
  const cancelButton = h("button", { type: "button", hidden: true, onclick: cancel }, "Cancel");
  const attachButton = h("button", { type: "button", onclick: () => picker.click() }, "Attach files");
  const buttons = h("div.row", attachButton, picker, chips, cancelButton, sendButton);
  const element = h(
    "form.composer",
    { onsubmit, ondrop, ondragover: (event) => event.preventDefault() },
    input,
    buttons,
  );
  const setBusy = (busy) => ([sendButton.hidden, cancelButton.hidden] = [busy, !busy]);
  return { element, setBusy };
}
