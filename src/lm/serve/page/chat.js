// The chat page. All text goes into text nodes, and the key and the chat stay in this page's memory.
const byId = (id) => document.getElementById(id);
const messages = [];
let key = "";
let running = null; // the AbortController of the reply that is being written

async function ask(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) show("login");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function show(form) {
  for (const id of ["login", "compose"]) byId(id).hidden = id !== form;
  byId(form === "login" ? "key" : "message").focus();
}

function add(parent, tag, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

// A network packet may end anywhere, even within a character.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function stream(turn, content) {
  const body = JSON.stringify({ model: byId("model").value, messages, stream: true });
  const response = await ask("v1/chat/completions", { method: "POST", body, signal: running.signal });
  let reasoning = null;
  for await (const { choices: [{ delta, finish_reason: ending }] } of events(response)) {
    if (delta.reasoning_content && !reasoning) {
      const details = Object.assign(document.createElement("details"), { open: true });
      add(details, "summary").append("Reasoning");
      reasoning = details.appendChild(new Text());
      turn.prepend(details);
    }
    if (delta.reasoning_content) reasoning.appendData(delta.reasoning_content);
    if (delta.content) content.appendData(delta.content);
    if (ending === "length") byId("problem").textContent = "The chat has filled the model's context.";
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("clear").disabled = running !== null;
  byId("stop").hidden = running === null;
}

async function send(text) {
  const question = add(byId("chat"), "article", "user");
  const turn = add(byId("chat"), "article", "assistant");
  const content = add(turn, "div").appendChild(new Text());
  question.append(text);
  turn.scrollIntoView();
  messages.push({ role: "user", content: text });
  byId("message").value = byId("problem").textContent = "";
  setRunning(new AbortController());
  let failed = false;
  try {
    await stream(turn, content);
  } catch (error) {
    failed = true;
    if (error.name !== "AbortError") byId("problem").textContent = error.message;
  }
  setRunning(null);
  if (!failed || content.textContent) {
    messages.push({ role: "assistant", content: content.textContent });
    return;
  }
  // With no answer, the question goes back to be edited.
  messages.pop();
  question.remove();
  turn.remove();
  byId("message").value ||= text;
}

async function connect() {
  try {
    const { data } = await (await ask("v1/models")).json();
    byId("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
    byId("problem").textContent = "";
    show("compose");
  } catch (error) {
    if (key || byId("login").hidden) byId("problem").textContent = error.message;
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  connect();
});
byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && byId("message").value.trim()) send(byId("message").value);
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("compose").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  messages.length = 0;
  byId("chat").replaceChildren();
  byId("problem").textContent = "";
});
connect();
