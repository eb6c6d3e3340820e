web: waitress-serve --listen 127.0.0.1:$PORT mainline_actors.web:app
app-store-stand-in: python -m mainline_actors.standin ${STAND_IN_PORT:-8700}
worker-apprank-scan: mainline-jobs worker apprank_scan --app mainline_actors
worker-apprank-agg: mainline-jobs worker apprank_agg --app mainline_actors
worker-cron-short: mainline-jobs worker cron_short --app mainline_actors
worker-signing: mainline-jobs worker signing --app mainline_actors
worker-signing-refresh: mainline-jobs worker signing_refresh --app mainline_actors
worker-release: mainline-jobs worker release --app mainline_actors
worker-media: mainline-jobs worker media --app mainline_actors
worker-import: mainline-jobs worker import --app mainline_actors
worker-publish: mainline-jobs worker publish --app mainline_actors
dashboard: mainline-jobs web --app mainline_actors
