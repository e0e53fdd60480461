# Pushes Sidekiq jobs one by one, while a Sidekiq process performs them. See ../applications.py.
# That process loads this file too, and writes a byte to a pipe for each job.
require "sidekiq"

Sidekiq.logger.level = Logger::ERROR
Redis.silence_deprecations = true if defined?(Redis) && Redis.respond_to?(:silence_deprecations=)

class Welcome
  include Sidekiq::Worker

  def perform(_user, _options)
    $stdout.syswrite(".")
  end
end

unless Sidekiq.server?
  ENV["REDIS_URL"] = ARGV.fetch(0)
  command = ["sidekiq", "--require", File.expand_path(__FILE__), "--environment", "production"]
  worker = IO.popen(command, in: File::NULL)
  begin
    $stdin.each_line do |line|
      count = Integer(line)
      count.times do |user|
        Welcome.perform_async(user, { "to" => "user#{user}@example.com", "locale" => "en" })
      end
      output = worker.read(count)
      abort "Sidekiq said: #{output}" unless output == "." * count
      $stdout.syswrite(line)
    end
  ensure
    Process.kill("KILL", worker.pid)
  end
end
