-- All that healthmon reads of DolphinScheduler 2.0 to 3.4. Run it in that database as the owner of the tables, after
--     create role healthmon login password '...';
-- Run it again after an upgrade. Tables that hold passwords, scripts or variables are granted by column.
-- If the database holds several DolphinScheduler schemas, set search_path to one first.
do $$
declare
    statement text;
    scheduler_schema regnamespace;
begin
    select relnamespace into strict scheduler_schema from pg_class
    where relname = 't_ds_schedules' and oid = coalesce(to_regclass('t_ds_schedules'), oid);
    perform set_config('search_path', scheduler_schema::text, true);
    execute format('grant usage on schema %I to healthmon', current_schema());
    for statement in
        select format('grant select on %I to healthmon', table_name)
        from information_schema.tables
        where table_schema = current_schema() and replace(table_name, 'workflow', 'process') in (
            'qrtz_scheduler_state', 'qrtz_triggers', 't_ds_jdbc_registry_client_heartbeat', 't_ds_jdbc_registry_data',
            't_ds_process_task_relation_log', 't_ds_project', 't_ds_relation_process_instance',
            't_ds_relation_sub_process', 't_ds_schedules', 't_ds_task_group', 't_ds_task_group_queue')
        union all
        select format('grant select (%s) on %I to healthmon', string_agg(quote_ident(column_name), ', '), table_name)
        from information_schema.columns
        join (values
            ('t_ds_user', 'id user_name'),
            ('t_ds_process_definition',
                'code version name project_code user_id release_state execution_type update_time'),
            ('t_ds_process_definition_log', 'id code name project_code'),
            ('t_ds_task_definition_log',
                'code version task_type task_params flag timeout timeout_flag timeout_notify_strategy'),
            ('t_ds_process_instance',
                'id name process_definition_code process_definition_version project_code state state_history '
                'start_time end_time restart_time schedule_time command_start_time run_times command_type '
                'command_param history_cmd is_sub_process dry_run test_flag failure_strategy task_depend_type'),
            ('t_ds_task_instance',
                'id name process_instance_id task_code task_type state flag submit_time start_time end_time '
                'retry_times max_retry_times is_cache task_group_id first_submit_time'),
            ('t_ds_command', 'process_definition_code command_type schedule_time start_time update_time'),
            ('t_ds_error_command', 'process_definition_code command_type schedule_time')
        ) as required (name, columns) on replace(table_name, 'workflow', 'process') = name
        where table_schema = current_schema()
            and replace(column_name, 'workflow', 'process') = any (string_to_array(columns, ' '))
        group by table_name
    loop
        execute statement;
    end loop;
end
$$;
