// Panning and zooming, by wheel, pinch and drag.

const MARGIN = 16;
const READABLE = 0.8;

export class Camera {
  x = 0;
  y = 0;
  scale = 1;
  /** Whether the latest press was a drag, and so no click. */
  hasDragged = false;

  constructor(canvas, world) {
    this.canvas = canvas;
    this.world = world;
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => this.#drag(event));
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.world.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const ratio = Math.min(Math.max(this.scale * factor, 0.02), 4) / this.scale;
    this.scale *= ratio;
    this.pan((x - this.x) * (1 - ratio), (y - this.y) * (1 - ratio));
  }

  /** All of it, or with `readably` as much as can be read, from the top. */
  fit({ width, height }, readably) {
    const [across, down] = this.#room();
    const whole = Math.min(across / width, down / height, 1.2);
    this.scale = Math.max(whole, readably ? Math.min(Math.max(across / width, READABLE), 1) : 0.02);
    if (readably && whole >= READABLE) this.scale = whole;
    this.x = MARGIN + (across - width * this.scale) / 2;
    this.y = MARGIN + Math.max(down - height * this.scale, 0) / 2;
    this.pan(0, 0);
  }

  /** Moves no further than it must. Of a box that is too large, its top left shows. */
  reveal({ x, y, width, height }) {
    const [across, down] = this.#room();
    const shift = (start, size, room) => {
      if (start >= 0 && start + Math.min(size, room) <= room) return 0;
      return Math.max(room - size, 0) / 2 - start;
    };
    this.pan(
      shift(this.x + x * this.scale - MARGIN, width * this.scale, across),
      shift(this.y + y * this.scale - MARGIN, height * this.scale, down),
    );
  }

  #room() {
    return [this.canvas.clientWidth - 2 * MARGIN, this.canvas.clientHeight - 2 * MARGIN];
  }

  #wheel(event) {
    event.preventDefault();
    const unit = event.deltaMode ? 20 : 1;
    if (event.ctrlKey || event.metaKey) {
      const { left, top } = this.canvas.getBoundingClientRect();
      const steps = Math.min(Math.max(event.deltaY * unit, -25), 25);
      this.zoom(Math.exp(-steps / 100), event.clientX - left, event.clientY - top);
    } else this.pan(-event.deltaX * unit, -event.deltaY * unit);
  }

  #drag(start) {
    this.hasDragged = false;
    if (start.button || start.target.tagName === "INPUT") return;
    let last = start;
    const listening = new AbortController();
    const follow = (event) => {
      if (!event.buttons) return listening.abort();
      const distance = Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY);
      this.hasDragged ||= distance > 4;
      if (!this.hasDragged) return;
      this.pan(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    };
    addEventListener("pointermove", follow, listening);
    addEventListener("pointerup", () => listening.abort(), listening);
  }
}
