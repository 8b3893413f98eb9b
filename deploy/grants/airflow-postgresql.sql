-- What healthmon reads of Airflow 2.6 to 3.4. Run it in Airflow's database, and again after an upgrade of Airflow.
-- First: CREATE ROLE healthmon LOGIN PASSWORD '...';
-- Columns are named one by one, which keeps run configs, executor configs and deferral arguments out of reach.
-- Those that a release lacks are skipped. If the database holds several Airflow schemas, SET search_path to one first.
DO $$
DECLARE
    target record;
    airflow_schema regnamespace;
BEGIN
    SELECT relnamespace INTO STRICT airflow_schema FROM pg_class
    WHERE relname = 'dag_run' AND oid = coalesce(to_regclass('dag_run'), oid);
    PERFORM set_config('search_path', airflow_schema::text, true);
    EXECUTE format('GRANT USAGE ON SCHEMA %s TO healthmon', airflow_schema);
    FOR target IN
        SELECT attrelid::regclass AS name, string_agg(quote_ident(attname), ', ') AS columns
        FROM (VALUES
            ('dag', 'dag_id is_paused is_draining is_active is_stale has_import_errors owners bundle_name fileloc '
                    'relative_fileloc schedule_interval timetable_summary max_active_runs next_dagrun_create_after'),
            ('dag_run', 'id dag_id run_id run_type state execution_date logical_date run_after data_interval_end '
                        'created_at queued_at start_date end_date updated_at clear_number triggered_by '
                        'created_dag_version_id'),
            ('task_instance', 'id dag_id run_id task_id map_index region_id region_index working_set state '
                              'start_date end_date try_number max_tries pool pool_slots queued_dttm'),
            ('task_instance_history', 'dag_id run_id task_id map_index state start_date end_date try_number max_tries'),
            ('task_fail', 'dag_id run_id task_id map_index start_date end_date'),
            ('task_reschedule', 'id ti_id dag_id run_id task_id map_index start_date'),
            ('serialized_dag', 'dag_id dag_version_id dag_hash created_at last_updated data data_compressed'),
            ('dag_version', 'id dag_id'),
            ('dag_tag', 'dag_id name'),
            ('import_error', 'bundle_name filename stacktrace'),
            ('log', 'id dttm event dag_id run_id execution_date extra'),
            ('job', 'job_type state hostname latest_heartbeat'),
            ('slot_pool', 'pool slots include_deferred'),
            ('task_outlet_dataset_reference', 'dag_id dataset_id'),
            ('dag_schedule_dataset_reference', 'dag_id dataset_id'),
            ('task_outlet_asset_reference', 'dag_id asset_id'),
            ('dag_schedule_asset_reference', 'dag_id asset_id')
        ) AS required (name, columns)
        JOIN pg_attribute ON attrelid = to_regclass(name) AND attname = ANY (string_to_array(columns, ' '))
        GROUP BY attrelid
    LOOP
        EXECUTE 'GRANT SELECT (' || target.columns || ') ON ' || target.name || ' TO healthmon';
    END LOOP;
END
$$;
