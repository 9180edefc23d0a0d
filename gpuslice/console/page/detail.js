// One node in full, with what its enforcer measures.

import {chosen, closeNode} from "./filter.js";
import {Bar, HeldFor} from "./fleet.js";
import {Note, classes, focus, html, useEffect, useMemo, useState} from "./parts.js";
import {call, useAction} from "./server.js";
import {SliceTable, rowOf, useUsage} from "./slices.js";
import {STATES, count, dotted, isOpen, modelsOf, nameOf, size} from "./words.js";

const SECONDS_BETWEEN_READINGS = 5;

export function Detail({name, me, status}) {
  const dialog = useMemo(() => ({}), []);
  const usage = useUsage([name], SECONDS_BETWEEN_READINGS);
  const node = status.nodes.find((each) => each.name === name);
  useEffect(() => {
    const element = dialog.current;
    element.showModal();
    element.querySelector(".chosen")?.scrollIntoView({block: "nearest"});
    return () => element.close(); // which gives the focus back
  }, []);
  function closeFromBackdrop({target, clientX}) {
    if (target === dialog.current && clientX < target.getBoundingClientRect().left) target.close();
  }
  const absence = status.complete && !status.namespace ? "This node is gone, or reports no GPUs." : "None of the pods shown here is on this node.";
  return html`<dialog id="detail" ref=${(element) => (dialog.current = element)} aria-labelledby="detail-name" onClick=${closeFromBackdrop}
      onClose=${() => chosen("node") === name && closeNode()}>
    <header><h2 id="detail-name">${name}</h2><button aria-label="Close" onClick=${() => dialog.current.close()}>×</button></header>
    ${node ? html`<${Node} me=${me} node=${node} usage=${usage} />` : html`<p class="quiet">${absence}</p>`}
  </dialog>`;
}

const Node = ({me, node, usage}) =>
  html`<p class="quiet">${dotted(modelsOf(node), node.pool && `pool ${node.pool}`, node.sharingMode, node.legacyMps && "legacy MPS")}</p>
    ${node.problem && html`<p class="note">${node.problem}</p>`}
    ${node.linkedSets.length > 0 && html`<p id="links" class="quiet">NVLink joins ${linksOf(node)}.</p>`}
    ${usage?.notes.map((text) => html`<${Note} text=${text} />`)}
    ${node.gpus.map((gpu) => html`<${Gpu} key=${gpu.uuid} me=${me} node=${node} gpu=${gpu} usage=${usage} />`)}
    ${node.wholeGpuPods.length > 0 &&
    html`<section>
      <h3>Pods with whole GPUs</h3>
      ${node.wholeGpuPods.map((each) => html`<p class="setting">${each.namespace}/${each.pod}<b>${count(each.gpus, "GPU")}</b></p>`)}
    </section>`}`;

function linksOf({gpus, linkedSets}) {
  const indexOf = (uuid) => gpus.find((gpu) => gpu.uuid === uuid)?.index;
  return linkedSets.map((set) => `GPUs ${set.map(indexOf).join("+")}`).join(", and ");
}

function Gpu({me, node, gpu, usage}) {
  const room = gpu.freeMiB == null ? gpu.usableMiB && size(gpu.usableMiB) : `${size(gpu.freeMiB, gpu.usableMiB)} of ${size(gpu.usableMiB)} free`;
  const facts = dotted(
    isOpen(gpu) ? room : STATES[gpu.state],
    gpu.mode,
    gpu.borrowed && "borrowed",
    gpu.xid && `Xid ${gpu.xid}`,
    gpu.strangerMiB && `${size(gpu.strangerMiB)} used outside any slice`,
  );
  return html`<section class=${classes(chosen("gpu") === gpu.uuid && "chosen")} data-gpu=${gpu.uuid}>
    <h3>${nameOf(gpu)}<small>${facts}</small></h3>
    <div class="line">
      <code>${gpu.uuid}</code>
      ${me.cordons && gpu.state !== "mig" && html`<${Cordon} node=${node} gpu=${gpu} />`}
    </div>
    ${(gpu.usableMiB != null || gpu.tenants.length > 0) && html`<${Bar} gpu=${gpu} />`}
    <${HeldFor} gpu=${gpu} />
    ${gpu.problem && html`<p class="problem">${gpu.problem}</p>`}
    ${gpu.tenants.length > 0 && html`<${SliceTable} me=${me} rows=${gpu.tenants.map((each) => rowOf(node, gpu, each))} usage=${usage} />`}
  </section>`;
}

function Cordon({node, gpu}) {
  const [isAsking, setAsking] = useState(false);
  const [run, {busy, error}] = useAction();
  const send = (reason) => run(() => call("POST", "cordon", {node: node.name, gpu: gpu.uuid, reason}).then(() => setAsking(false)));
  function submit(event) {
    event.preventDefault();
    send(event.target.elements.reason.value);
  }
  const refusal = error && html`<small class="error" role="alert">${error.message}</small>`;
  if (!isAsking) {
    const act = gpu.hasCordon ? () => send(null) : () => setAsking(true);
    return html`<button class="link cordon" aria-busy=${busy} onClick=${act}>${gpu.hasCordon ? "Uncordon" : "Cordon"}</button>${refusal}`;
  }
  return html`<form class="inline" onSubmit=${submit}>
    <input name="reason" maxlength="200" placeholder="Why, for the next admin" aria-label="Reason" autocomplete="off" ref=${focus} />
    <button class="button primary" aria-busy=${busy}>Cordon</button>
    <button class="button" type="button" onClick=${() => setAsking(false)}>Cancel</button>
    ${refusal || html`<small>It takes no new slices. The slices that it has keep running.</small>`}
  </form>`;
}
