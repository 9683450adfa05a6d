import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { basename, join } from "node:path";

const [site, port] = process.argv.slice(2);
const banner = "v1";
createServer(async (request, response) => {
  console.log(request.method, request.url);
  response.setHeader("X-Server", banner);
  if (request.url.endsWith(".js")) response.setHeader("Content-Type", "text/javascript");
  response.end(await readFile(join(site, basename(request.url))).catch(() => "not found"));
}).listen(port, "127.0.0.1", () => console.log(`listening on ${port}`));
