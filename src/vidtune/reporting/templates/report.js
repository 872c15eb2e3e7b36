// Pointing at a run anywhere picks it out in the charts.
const marked = [...document.querySelectorAll("[data-runs]")];
const runsOf = element => element.dataset.runs.trim().split(" ");
document.addEventListener("pointerover", event => {
  const chosen = event.target.closest("[data-runs]");
  for (const element of marked) {
    element.classList.toggle("faded", !!chosen && !runsOf(element).some(run => runsOf(chosen).includes(run)));
  }
});

// Videos that are compared start together, and start again together when the last has ended.
let paused = matchMedia("(prefers-reduced-motion: reduce)").matches;
const button = document.getElementById("pause");
const visible = new Set();
const videosOf = element => [...element.querySelectorAll("video")];

function restart(grid) {
  for (const video of videosOf(grid)) {
    if (paused || !visible.has(grid)) {
      video.pause();
    } else {
      video.currentTime = 0;
      video.play().catch(() => {});
    }
  }
}

const watcher = new IntersectionObserver(changes => {
  for (const { target, isIntersecting } of changes) {
    isIntersecting ? visible.add(target) : visible.delete(target);
    restart(target);
  }
});

for (const grid of document.querySelectorAll("table.videos")) {
  for (const video of videosOf(grid)) {
    video.loop = video.autoplay = false;
    video.addEventListener("click", () => video.requestFullscreen());
    video.addEventListener("ended", () => videosOf(grid).every(one => one.paused || one.error) && restart(grid));
  }
  watcher.observe(grid);
}

if (button) {
  const label = () => (button.textContent = paused ? "Play" : "Pause");
  label();
  button.addEventListener("click", () => {
    paused = !paused;
    label();
    visible.forEach(restart);
  });
}
