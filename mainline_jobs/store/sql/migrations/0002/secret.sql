-- Which of each kind's arguments the commands and the dashboard mask. A row outlasts its kind's route, since
-- the jobs do.
CREATE TABLE dramatiq.secret (
    kind text PRIMARY KEY,
    rules text[] NOT NULL
);
