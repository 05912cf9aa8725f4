// Builds an episode's row from the events of one that is being played.
export class LiveEpisode {
  status = "waiting";
  row = { id: "main", messages: [], rollbacks: [], side_conversations: [] };
  #speakers = new Map([["main", this.row]]);

  add(event) {
    const speaker = this.#speakers.get(event.speaker);
    if (event.type === "status") this.status = event.status;
    if (event.type === "text") speaker.writing = (speaker.writing ?? "") + event.text;
    if (event.type === "message" || event.type === "rollback") speaker.writing = "";
    if (event.type === "message") speaker.messages.push(event.message);
    if (event.type === "rollback") speaker.rollbacks.push({ ...event.rollback, position: speaker.messages.length });
    if (event.type === "side_conversation") {
      const place = { parent: "main", position: this.row.messages.length };
      const side = { id: event.speaker, agent: event.agent, kind: event.kind, messages: [], rollbacks: [], ...place };
      this.#speakers.set(side.id, side);
      this.row.side_conversations.push(side);
    }
  }
}
