CREATE SCHEMA IF NOT EXISTS mainline;

CREATE TABLE IF NOT EXISTS mainline.products (
    id text PRIMARY KEY,
    name text NOT NULL,
    price numeric(12, 2) NOT NULL
);

CREATE TABLE IF NOT EXISTS mainline.ranks (
    day date,
    country text,
    product_id text,
    rank integer NOT NULL,
    PRIMARY KEY (day, country, product_id)
) PARTITION BY RANGE (day);

CREATE TABLE IF NOT EXISTS mainline.trends (
    day date,
    product_id text,
    countries integer NOT NULL,
    average_rank numeric(8, 2) NOT NULL,
    places_gained numeric(8, 2),  -- Since the day before, if that was scanned.
    PRIMARY KEY (day, product_id)
);

CREATE TABLE IF NOT EXISTS mainline.tasks (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    title text NOT NULL,
    state text NOT NULL DEFAULT 'open',
    touched_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE IF NOT EXISTS mainline.commits (
    sha text PRIMARY KEY,
    subject text NOT NULL
);

CREATE TABLE IF NOT EXISTS mainline.profiles (
    product_id text PRIMARY KEY REFERENCES mainline.products,
    serial text NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE IF NOT EXISTS mainline.signing_problems (
    product_id text PRIMARY KEY REFERENCES mainline.products,
    problem text NOT NULL
);

CREATE TABLE IF NOT EXISTS mainline.releases (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    notes text NOT NULL DEFAULT '',
    state text NOT NULL DEFAULT 'draft' CHECK (state IN ('draft', 'in_review', 'approved', 'rejected'))
);

CREATE TABLE IF NOT EXISTS mainline.widgets (
    id bigint PRIMARY KEY,
    name text NOT NULL,
    live_release_id bigint REFERENCES mainline.releases
);

CREATE TABLE IF NOT EXISTS mainline.assets (
    id bigint PRIMARY KEY,
    widget_id bigint NOT NULL REFERENCES mainline.widgets,
    path text NOT NULL,  -- Within the folder of files.
    sha256 text          -- Set once processed.
);

CREATE TABLE IF NOT EXISTS mainline.publishes (
    release_id bigint PRIMARY KEY REFERENCES mainline.releases,
    widget_id bigint NOT NULL REFERENCES mainline.widgets,
    last_step uuid NOT NULL,  -- The workflow's last job, for the widget's next publish to wait on.
    started_at timestamptz,
    finished_at timestamptz
);
