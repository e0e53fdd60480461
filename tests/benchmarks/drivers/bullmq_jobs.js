// Adds BullMQ jobs one by one, while a worker completes them. See ../applications.py.
const readline = require("node:readline");
const { Queue, Worker } = require("bullmq");
const Redis = require("ioredis");

const connect = () => new Redis(process.argv[2], { maxRetriesPerRequest: null });
const OPTIONS = { attempts: 3, removeOnComplete: 1000 };

function fail(error) {
  console.error(error);
  process.exit(1);
}

async function main() {
  const queue = new Queue("mail", { connection: connect(), defaultJobOptions: OPTIONS });
  const send = async (job) => ({ sent: job.data.to });
  const worker = new Worker("mail", send, { connection: connect(), concurrency: 10 });
  worker.on("error", fail).on("failed", (_, error) => fail(error));

  for await (const line of readline.createInterface({ input: process.stdin })) {
    let left = Number(line);
    const completed = new Promise((resolve) => worker.on("completed", () => --left || resolve()));
    for (let user = 0; user < Number(line); user++) {
      await queue.add("welcome", { user, to: `user${user}@example.com`, locale: "en" });
    }
    await completed;
    worker.removeAllListeners("completed");
    console.log(line);
  }
  process.exit(0);
}

main().catch(fail);
