const [flag, search, shown] = ["flag", "search", "shown"].map((id) => document.getElementById(id));
const cards = [...document.querySelectorAll("article")].map((element) => ({
  element,
  flags: element.dataset.flags.split(" "),
  text: element.textContent.toLowerCase(),
}));

function filter() {
  const words = search.value.toLowerCase();
  for (const card of cards) {
    card.element.hidden = (flag.value !== "" && !card.flags.includes(flag.value)) || !card.text.includes(words);
  }
  shown.textContent = `${cards.filter((card) => !card.element.hidden).length} shown`;
}
flag.addEventListener("change", filter);
search.addEventListener("input", filter);
filter();

// One player moves from clip to clip, so that a long page never has many files open.
const player = Object.assign(document.createElement("video"), { controls: true, autoplay: true, muted: true });
player.addEventListener("error", () => player.replaceWith("This browser cannot play the file."));
document.querySelector("main").addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link?.hash) return; // A still opens as any link does.
  event.preventDefault();
  player.src = link.href;
  link.after(player);
});
