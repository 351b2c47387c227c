/** Fixtures for tests in a real editor. The tests share one window, which is slow to open. */

import * as fs from "node:fs";
import * as os from "node:os";
import * as path from "node:path";
import { test as base, chromium, expect } from "@playwright/test";
import { CodeServer } from "./codeServer";
import { Debugger } from "./debugger";
import { Workbench } from "./workbench";
import { Workspace } from "./workspace";

interface Shared {
  /** `test.use({ trusted: false })` gets a window of its own, in Restricted Mode. */
  trusted: boolean;
  scratch: string;
  workspace: Workspace;
  codeServer: CodeServer;
  window: Workbench;
}

interface PerTest {
  workbench: Workbench;
  debug: Debugger;
}

const worker = { scope: "worker", timeout: 180_000 } as const;

export const test = base.extend<PerTest, Shared>({
  trusted: [true, { scope: "worker", option: true }],

  scratch: [
    async ({}, use) => {
      const folder = fs.realpathSync(fs.mkdtempSync(path.join(os.tmpdir(), "jaxscope-")));
      await use(folder);
      fs.rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
    },
    worker,
  ],

  // Both names have a space, to catch quoting mistakes.
  workspace: [({ scratch }, use) => use(new Workspace(path.join(scratch, "my project"))), worker],

  codeServer: [
    async ({ scratch }, use) => {
      const server = new CodeServer(path.join(scratch, "vs code"));
      await use(server);
      await server.stop();
    },
    worker,
  ],

  window: [
    async ({ codeServer, workspace, trusted }, use) => {
      const [url, browser] = await Promise.all([codeServer.start({ trusted }), launchBrowser()]);
      const context = await browser.newContext({
        viewport: { width: 1100, height: 760 },
        deviceScaleFactor: process.env.UPDATE_SCREENSHOTS ? 1.5 : 1,
      });
      context.setDefaultTimeout(60_000);
      const page = await context.newPage();
      await page.goto(`${url}?folder=${encodeURIComponent(workspace.root)}`);
      await expect(page.getByRole("treeitem", { name: "pyproject.toml" })).toBeVisible();
      const workbench = new Workbench(page, workspace);
      await workbench.closeAll();
      await use(workbench);
      await browser.close();
    },
    worker,
  ],

  workbench: async ({ window, codeServer }, use, info) => {
    await use(window);
    if (info.status === info.expectedStatus) {
      await window.reset();
    } else {
      // Playwright opens a new window after a failure.
      for (const [index, page] of window.page.context().pages().entries()) {
        await page.screenshot({ path: info.outputPath(`failure-${index}.png`) });
      }
      fs.writeFileSync(info.outputPath("jaxscope.log"), codeServer.logs().join("\n"));
    }
  },

  debug: ({ workbench }, use) => use(new Debugger(workbench.page)),
});

export { expect };

function launchBrowser() {
  const executablePath = process.env.CHROMIUM;
  if (!executablePath) throw new Error("CHROMIUM is not set. Run these with ./dev test editor");
  return chromium.launch({
    executablePath,
    args: [
      "--disable-background-networking",
      "--disable-lcd-text",
      "--no-proxy-server",
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
  });
}
