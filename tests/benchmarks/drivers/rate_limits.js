// Counts requests of 1,000 users with rate-limiter-flexible, 20 at a time. See ../applications.py.
const readline = require("node:readline");
const Redis = require("ioredis");
const { RateLimiterRedis } = require("rate-limiter-flexible");

const USERS = 1000;
const AT_ONCE = 20;

async function main() {
  const storeClient = new Redis(process.argv[2]);
  const limiter = new RateLimiterRedis({ storeClient, points: 20, duration: 60 });
  // A request over the limit is rejected with a result, and a failure with an Error.
  const overLimit = (reason) => {
    if (reason instanceof Error) throw reason;
  };

  for await (const line of readline.createInterface({ input: process.stdin })) {
    let left = Number(line);
    const serve = async () => {
      while (left-- > 0) await limiter.consume(`user:${left % USERS}`).catch(overLimit);
    };
    await Promise.all(Array.from({ length: AT_ONCE }, serve));
    console.log(line);
  }
  process.exit(0);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
