-- math.random on the rand48 generator, so that a seed gives the numbers that it gives in Redis.
local errors = require("errors")
local floor = math.floor

-- The 48-bit state is kept in halves, whose products a double holds exactly.
local HALF = 2 ^ 24
local MULTIPLIER_HIGH, MULTIPLIER_LOW, INCREMENT = 0x5DE, 0xECE66D, 0xB
local LARGEST = 2 ^ 31 - 1
local high, low

local function next_fraction()
  local product = low * MULTIPLIER_LOW + INCREMENT
  high = (high * MULTIPLIER_LOW + low * MULTIPLIER_HIGH + floor(product / HALF)) % HALF
  low = product % HALF
  return (high * 2 ^ 7 + floor(low / 2 ^ 17)) % LARGEST / LARGEST
end

local function randomseed(seed)
  seed = errors.check_integer(seed, 1, "randomseed") % 2 ^ 32
  if seed ~= seed then seed = 0 end
  high, low = floor(seed / 2 ^ 8), seed % 2 ^ 8 * 2 ^ 16 + 0x330E
end

local function random(...)
  local fraction, count = next_fraction(), select("#", ...)
  if count == 0 then return fraction end
  if count > 2 then errors.fail("wrong number of arguments") end
  local least = count == 2 and errors.check_integer((...), 1, "random") or 1
  local most = errors.check_integer(select(count, ...), count, "random")
  if least > most then errors.bad_argument(count, "random", "interval is empty") end
  return floor(fraction * (most - least + 1)) + least
end

randomseed(require("host").seed)
return { random = random, randomseed = randomseed }
